// Downloads and checks all that an answer depends on, and runs the model off the page's thread.
// It is no module, since LiteRT.js calls importScripts.
const TYPES = { js: "text/javascript", mjs: "text/javascript", wasm: "application/wasm" };
const progress = { held: 0, size: 0 };
let checksums;

class DownloadError extends Error {
  constructor(name, problem) {
    super(`The download of ${name} ${problem}. Reload the page; if that does not help, the site's files have to be put up again.`);
  }
}

async function fetched(name, cache) {
  const response = await fetch(name, { cache });
  if (!response.ok) throw new DownloadError(name, `failed with status ${response.status}`);
  return response;
}

// Returns a file whose length and hash are right. The browser's own copy may be the damaged one.
async function download(name, cache = "no-cache") {
  const { size, integrity } = checksums[name] ?? {};
  let [held, problem] = [0, "failed"];
  progress.size += size;
  const counted = new TransformStream({
    transform(part, next) {
      held += part.length;
      progress.held += part.length;
      postMessage(progress);
      next.enqueue(part);
    },
  });
  try {
    const body = (await fetched(name, cache)).body.pipeThrough(counted);
    const headers = { "Content-Type": TYPES[name.split(".").pop()] ?? "" };
    const file = await new Response(body, { headers }).blob();
    problem = held === size ? "is damaged" : `is damaged: it has ${held} bytes, not ${size}`;
    if (held !== size || !integrity) throw new Error(problem);
    // fetch checks a hash on plain http too, where there is no crypto.subtle.
    const url = URL.createObjectURL(file);
    await fetch(url, { integrity }).finally(() => URL.revokeObjectURL(url));
    return file;
  } catch (error) {
    if (cache === "reload") throw error instanceof DownloadError ? error : new DownloadError(name, problem);
    progress.held -= held;
    progress.size -= size;
    return download(name, "reload");
  }
}

const files = {
  text: async (name) => (await download(name)).text(),
  json: async (name) => JSON.parse(await files.text(name)),
  bytes: async (name) => new Uint8Array(await (await download(name)).arrayBuffer()),
  url: async (name) => URL.createObjectURL(await download(name)),
  module: async (name) => import(await files.url(name)),
};

async function load() {
  checksums = await fetched("checksums.json", "reload")
    .then((response) => response.json())
    .catch(() => Promise.reject(new DownloadError("checksums.json", "failed or is damaged")));
  const [settings, { loadChat }] = await Promise.all([files.json("settings.json"), files.module("chat.js")]);
  const chat = await loadChat(files, settings);
  postMessage({ title: settings.title, about: settings.about });

  // A request with a question starts an answer, and each gets the answer's next step.
  let steps;
  let queue = Promise.resolve();
  onmessage = ({ data: { id, question, history } }) => {
    queue = queue
      .then(async () => {
        if (question) steps = chat.answer(question, history);
        const { value, done } = await steps.next();
        postMessage({ id, done, ...value });
      })
      .catch((error) => postMessage({ id, error: error.message ?? String(error) }));
  };
}

load().catch((error) => {
  console.error(error);
  const other = `The model did not start. Close other tabs and reload, or try an up-to-date browser. (${error.message ?? error})`;
  postMessage({ error: error instanceof DownloadError || error.isForUser ? error.message : other });
});
