// From conversations to tokens and back, as jax2tf's Python does.
// Put into a message's special tokens, so that they are not read as such. No valid text has it.
const BREAK = "\udfff";
const joined = (text) => text.replace(/\u{dfff}/gu, "");

export async function loadTokenizer(files, format) {
  const [file, tokenizers, { Template }] = await Promise.all([
    files.json("tokenizer.json"),
    files.module("lib/tokenizers.mjs"),
    files.module("lib/jinja.js"),
  ]);
  const special = new Map(Object.entries(format.special_tokens));
  // The library finds special tokens in any text, so it knows them under names that nobody types.
  const secret = Math.random().toString(36).slice(2);
  const hidden = new Map([...special.values()].map((id) => [id, `[${secret}${id}]`]));
  for (const token of file.added_tokens) token.content = hidden.get(token.id) ?? token.content;
  const library = new tokenizers.Tokenizer(file, { clean_up_tokenization_spaces: false });
  const prepared = file.sentencepiece
    ? (await files.module("sentencepiece.js")).asSentencePiece(library, tokenizers, file.sentencepiece, hidden)
    : (text) => text;
  const escaped = [...special.keys()].sort((a, b) => b.length - a.length).map((x) => x.replace(/[^\w\s]/g, "\\$&"));
  const pattern = new RegExp(escaped.join("|") || "(?!)", "g");

  function encode(text) {
    const { ids, tokens } = library.encode(prepared(text), { add_special_tokens: false });
    // A special token can also be an ordinary piece of the vocabulary. Typed, it is spelt out.
    const spelt = (piece) => [...piece].map((letter) => library.token_to_id(letter) ?? library.model.unk_token_id);
    return ids.flatMap((id, i) => (special.has(tokens[i]) ? spelt(tokens[i]) : id)).filter(Number.isInteger);
  }

  function broken(text) {
    while (text.search(pattern) >= 0) text = text.replace(pattern, (found) => [...found].join(BREAK));
    return text;
  }

  function render(template, messages, change) {
    messages = messages.map(({ role, content }) => ({ role, content: change(broken(content.toWellFormed())) }));
    return new Template(template).render({ tools: null, documents: null, ...format.template_variables, messages, add_generation_prompt: true });
  }

  return {
    decode(tokens) {
      const shown = tokens.filter((id) => !hidden.has(id) && library.id_to_token(id) !== undefined);
      return shown.length ? library.decode(shown) : "";
    },
    // Returns the tokens after which the model answers; without a template, it continues.
    prompt(messages, template = format.chat_template) {
      if (!template) return [format.start_token ?? [], encode(messages.map((x) => x.content).join(""))].flat();
      // Breaks at a message's ends keep it from completing a token that the template starts.
      const plain = render(template, messages, (text) => text);
      const guarded = render(template, messages, (text) => text.replace(/\S(.*\S)?/s, `${BREAK}$&${BREAK}`));
      const text = joined(guarded) === joined(plain) ? guarded : plain;
      return encode(joined(text.replace(pattern, (found) => hidden.get(special.get(found)))));
    },
  };
}
