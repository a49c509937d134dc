// The page. The model runs in worker.js, which takes one step for each request.
const $ = (id) => document.getElementById(id);
const megabytes = (bytes) => (bytes / 1e6).toFixed(1);
const STALLED_AFTER_MS = 10_000;
const worker = new Worker("worker.js");

// The exchanges that the model remembers, and the one that it is answering.
let remembered = [];
let current = null;
let count = 0;
let followedTo = 0;
let ready, stallTimer;

function say(text, failed = false) {
  if ($("status").textContent !== text) $("status").textContent = text;
  $("status").classList.toggle("failed", failed);
}

// Changes the conversation, and follows its end unless the reader has scrolled away from there.
function following(change) {
  const list = $("messages");
  const below = () => list.scrollHeight - list.scrollTop - list.clientHeight;
  const follows = list.scrollTop >= followedTo || below() < 4;
  change();
  if (follows && below() >= 1) list.scrollTop = list.scrollHeight;
  followedTo = follows ? list.scrollTop : Infinity;
}

function element(className, textContent) {
  return Object.assign(document.createElement("div"), { className, textContent, dir: "auto" });
}

function setCurrent(exchange) {
  current = exchange;
  $("send").disabled = $("clear").disabled = Boolean(current) || !ready;
  if (!current && document.activeElement === $("stop")) $("question").focus();
  $("stop").hidden = !current;
}

function ask() {
  const question = $("question").value.trim();
  if (!ready || current || !question) return;
  const bubbles = [element("user", question), element("assistant", "")];
  setCurrent({ id: ++count, question, answer: "", bubbles });
  worker.postMessage({ id: count, question, history: remembered.map((x) => [x.question, x.answer]) });
  $("question").value = "";
  $("question").focus();
  say("Answering…");
  followedTo = 0;
  following(() => $("messages").append(...bubbles));
}

function finish(note = "") {
  const { answer, bubbles, forgot = "" } = current;
  if (answer) remembered.push(current);
  else note = `${note || "The model gave no answer."} It will not remember this message.`;
  $("spoken").textContent = `${forgot} ${bubbles[1].textContent} ${note}`;
  following(() => {
    if (!answer) bubbles[1].remove();
    if (note) $("messages").append(element("note", note));
    setCurrent(null);
    say(ready);
  });
}

function show({ forgotten, tokens, text, html, done, note, error }) {
  const { id, question, bubbles } = current;
  if (error && !current.answer) {
    for (const bubble of bubbles) bubble.remove();
    $("question").value = [question, $("question").value].filter(Boolean).join("\n");
    setCurrent(null);
    return say(error, true);
  }
  if (done || error) return finish(note ?? error);
  worker.postMessage({ id });
  following(() => {
    if (forgotten) {
      for (const { bubbles } of remembered.splice(0, forgotten)) bubbles.forEach((x) => x.classList.add("forgotten"));
      const what = forgotten > 1 ? `${forgotten} oldest messages and their answers` : "oldest message and its answer";
      bubbles[1].before(element("note", (current.forgot = `To make room, the model forgot the ${what}.`)));
    }
    if (!tokens) return;
    current.answer = text;
    bubbles[1].innerHTML = html;
    current.start ??= performance.now();
    const rate = (1000 * (tokens.length - 1)) / (performance.now() - current.start);
    if (tokens.length > 4) $("speed").textContent = `${rate.toFixed(0)} tokens/s`;
  });
}

function showLoading({ held = 0, size = 0, title, about, error }) {
  clearTimeout(stallTimer);
  $("download").hidden = Boolean(about || error);
  if (error) {
    worker.onmessage = null;
    worker.terminate();
    ready = null;
    if (current) finish("The answer was cut off.");
    setCurrent(null);
    return say(error, true);
  }
  if (about) {
    document.title = $("title").textContent = title;
    ready = about;
    setCurrent(null);
    return say(about);
  }
  $("download").value = size && held / size;
  if (size && held === size) return say("Preparing the model…");
  say("Downloading the model…");
  const stalled = `The download has stalled at ${megabytes(held)} MB. Check the connection, or reload the page.`;
  stallTimer = setTimeout(() => say(stalled, true), STALLED_AFTER_MS);
}

worker.onmessage = ({ data }) => {
  if (!data.id) showLoading(data);
  else if (data.id === current?.id) show(data);
};
worker.onerror = () => showLoading({ error: "The page's code is damaged or has crashed. Reload the page." });
showLoading({});

$("composer").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("stop").onclick = () => finish("Stopped.");
$("clear").onclick = () => {
  remembered = [];
  $("messages").replaceChildren($("welcome"));
  $("question").focus();
  say(ready);
};
document.onkeydown = (event) => {
  // Keys that an input method takes. Safari shows that only in the code.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Escape" && current) finish("Stopped.");
  if (event.key !== "Enter" || event.shiftKey || event.target !== $("question")) return;
  event.preventDefault();
  ask();
};
