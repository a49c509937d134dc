// Makes Hugging Face's tokenizer split text as SentencePiece does. `hidden` names the special tokens.
export function asSentencePiece(library, { PrecompiledNormalizer }, rules, hidden) {
  const { model } = library;
  // Any two pieces merge if the result is a piece, the best score first.
  model.bpe_ranks = { get: (pair) => rules.ranks[library.token_to_id(JSON.parse(pair).join(""))] ?? undefined };
  if (model.trie) {
    // No text is split into control tokens, nor into the names of bytes.
    model.trie = new model.trie.constructor();
    model.trie.extend(model.vocab.filter((_, id) => Number.isInteger(rules.ranks[id])));
  }
  model.fuse_unk = !rules.bytes;
  const split = model.encode.bind(model);
  const bytes = (text) => Array.from(new TextEncoder().encode(text), (x) => `<0x${x.toString(16).toUpperCase().padStart(2, "0")}>`);
  if (rules.bytes) model.encode = (texts) => split(texts).flatMap((x) => (library.token_to_id(x) === undefined ? bytes(x) : x));

  const normalise = { identity: (x) => x, nfkc: (x) => x.normalize("NFKC"), nmt_nfkc: new PrecompiledNormalizer({}) }[rules.normaliser];
  const controls = new RegExp(`(${rules.controls.map((id) => `\\${hidden.get(id)}`).join("|") || "(?!)"})`);
  // What lies between control tokens is a text of its own. This returns it with its spaces marked.
  return (whole) =>
    whole.split(controls).map((part, i) => {
      if (i % 2) return part;
      const text = rules.trims ? normalise(part).replace(/ +/g, " ").replace(/^ | $/g, "") : normalise(part);
      return text && `${rules.prefix}${text}`.replaceAll(" ", "▁");
    }).join("");
}
