// A conversation with an exported model: what fits its context, and the tokens of an answer.
// Earlier turns are dropped until an answer has this many tokens, or a quarter of the context.
const ROOM_TO_ANSWER = 512;
const SHORTEST_ANSWER = 16;
const [TOP_K, TOP_P] = [40, 0.95];

export async function loadChat(files, settings) {
  const [run, tokenizer, { default: MarkdownIt }] = await Promise.all([
    files.module(settings.runner).then(({ loadRunner }) => loadRunner(files, settings.card)),
    files.module("tokenizer.js").then(({ loadTokenizer }) => loadTokenizer(files, settings.card.text)),
    files.module("lib/markdown-it.mjs"),
  ]);
  const { template, prompts } = settings.samples;
  if (prompts.some(([messages, tokens]) => `${tokenizer.prompt(messages, template)}` !== `${tokens}`)) {
    const message = "The page's tokenizer reads text differently from the model's, so its answers would be wrong. Use “jax2tf chat”.";
    throw Object.assign(new Error(message), { isForUser: true });
  }
  // An answer is not trusted: it gets no HTML, no images, and only links to the web or to mail.
  const markdown = new MarkdownIt({ html: false, breaks: true }).disable("image");
  markdown.validateLink = (url) => /^(https?|mailto):/i.test(url);
  return new Chat(run, tokenizer, markdown, settings);
}

function sample(logits, temperature) {
  const best = []; // The likeliest tokens, in order.
  logits.forEach((value, id) => {
    if (best.length === TOP_K && value <= logits[best.at(-1)]) return;
    best.splice(best.findLastIndex((other) => logits[other] >= value) + 1, 0, id);
    best.splice(TOP_K);
  });
  if (!temperature) return best[0];
  let total = 0;
  const sums = best.map((id) => (total += Math.exp((logits[id] - logits[best[0]]) / temperature)));
  const drawn = Math.random() * sums.find((sum) => sum >= TOP_P * total);
  return best[sums.findIndex((sum) => sum >= drawn)];
}

class Chat {
  // The tokens that the cache holds.
  read = [];

  constructor(run, tokenizer, markdown, { card, system, temperature }) {
    Object.assign(this, { run, tokenizer, markdown, card, system, temperature });
  }

  prompt(question, history) {
    const messages = [...history.flat(), question].map((content, i) => ({ role: i % 2 ? "assistant" : "user", content }));
    return this.tokenizer.prompt(this.system ? [{ role: "system", content: this.system }, ...messages] : messages);
  }

  checkLength(question) {
    const { context } = this.card;
    const excess = (text) => this.prompt(text, []).length + Math.min(SHORTEST_ANSWER, context >> 2) - context;
    if (excess(question) <= 0) return;
    const letters = [...question];
    let [fits, over] = [0, letters.length];
    while (over - fits > 1) {
      const middle = (fits + over) >> 1;
      if (excess(letters.slice(0, middle).join("")) > 0) over = middle;
      else fits = middle;
    }
    throw new Error(`That message is too long for the model: the first ${fits} of its ${letters.length} characters fit. Shorten it.`);
  }

  // Reads the first of these tokens with one call, and returns the logits if it has any.
  async call(tokens, length) {
    const part = tokens.slice(0, length);
    const read = this.read;
    // Padding is token 0 at position 0.
    const [padded, positions] = [new Int32Array(length), new Int32Array(length)];
    padded.set(part);
    positions.set(part.map((_, i) => read.length + i));
    this.read = []; // After a failure, the cache is of no use.
    const logits = await this.run(length === 1 ? "decode" : `prefill_${length}`, padded, positions);
    // LiteRT.js does not throw when a call fails.
    if (logits?.some((x) => !(x < Infinity))) throw new Error("The model computed no numbers. Reload the page, or export it again.");
    this.read = [...read, ...part];
    return logits;
  }

  // The signature's length for the next of `count` tokens. A chunk has to end within the context.
  chunk(count) {
    const room = this.card.context - this.read.length;
    const fitting = [1, ...this.card.prefill_lengths.filter((n) => n <= room).sort((a, b) => a - b)];
    return count > 2 ? fitting.findLast((n, i) => i < 2 || n <= 1.34 * count) : 1;
  }

  // Yields after each call of the model. `history` has pairs of a question and its answer.
  async *answer(question, history) {
    const { context, text: format } = this.card;
    this.checkLength(question);
    if (!format.chat_template) history = [];
    let forgotten = 0;
    let prompt;
    while ((prompt = this.prompt(question, history.slice(forgotten))).length > context - Math.min(ROOM_TO_ANSWER, context >> 2)) {
      if (forgotten === history.length) break;
      forgotten++;
    }
    if (!prompt.length) throw new Error("The model has no tokens for that message. Write another.");
    yield { forgotten };

    // Not every cache can go back, but each starts anew at position 0.
    if (this.read.length >= prompt.length || this.read.some((token, i) => token !== prompt[i])) this.read = [];
    for (let rest; (rest = prompt.slice(this.read.length, -1)).length; yield {}) await this.call(rest, this.chunk(rest.length));

    for (const tokens = []; this.read.length < context; ) {
      const logits = await this.call([tokens.at(-1) ?? prompt.at(-1)], 1);
      const token = sample(logits, this.temperature);
      if (format.stop_tokens.includes(token)) return {};
      tokens.push(token);
      const text = this.tokenizer.decode(tokens).replace(/\ufffd+$/, ""); // A character may have more bytes to come.
      yield { tokens, text, html: this.markdown.render(text) };
    }
    return { note: `The answer was cut off, since the model's context of ${context} tokens is full.` };
  }
}
