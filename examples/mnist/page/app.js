import { centred, trace } from "./centre.js";

const element = (id) => document.getElementById(id);
const pad = element("pad");
const bars = Array.from({ length: 10 }, (_, digit) => {
  const bar = element("bar").content.firstElementChild.cloneNode(true);
  bar.querySelector("b").textContent = digit;
  return element("bars").appendChild(bar);
});

let model;
let strokes = [];
let scheduled = false;

function predict(pixels) {
  return tf.tidy(() => model.execute({ image: tf.tensor(pixels, [1, 28, 28, 1]) }).dataSync());
}

function show(pixels, probabilities) {
  const percent = (p) => `${Math.round(100 * p)}%`;
  const best = probabilities?.indexOf(Math.max(...probabilities));
  element("guess").value = best ?? "?";
  element("confidence").textContent = probabilities ? `${percent(probabilities[best])} sure` : "";
  bars.forEach((bar, digit) => {
    const share = percent(probabilities?.[digit] ?? 0);
    bar.classList.toggle("best", digit === best);
    bar.querySelector(".fill").style.width = share;
    bar.querySelector("small").textContent = share;
  });
  const image = new ImageData(28, 28);
  pixels?.forEach((ink, i) => image.data.set([255, 255, 255, 255 * ink], 4 * i));
  element("seen").getContext("2d").putImageData(image, 0, 0);
}

function update() {
  if (scheduled) return;
  scheduled = true;
  requestAnimationFrame(() => {
    scheduled = false;
    const context = pad.getContext("2d");
    context.clearRect(0, 0, pad.width, pad.height);
    trace(context, strokes, 36);
    const pixels = strokes.length ? centred(strokes) : undefined;
    show(pixels, pixels && model && predict(pixels));
  });
}

function extend(event) {
  const scale = pad.width / pad.clientWidth;
  strokes.at(-1)?.push([event.offsetX * scale, event.offsetY * scale]);
  update();
}

pad.addEventListener("pointerdown", (event) => {
  if (!event.isPrimary || event.button !== 0) return;
  pad.setPointerCapture(event.pointerId);
  strokes.push([]);
  extend(event);
});
pad.addEventListener("pointermove", (event) => {
  if (event.isPrimary && pad.hasPointerCapture(event.pointerId)) extend(event);
});
element("clear").addEventListener("click", () => {
  strokes = [];
  update();
});
pad.addEventListener("contextrestored", update);

// Damaged weights would still load, and guess wrongly, so the browser checks each file's hash.
async function load() {
  const checksums = await (await fetch("draw-checksums.json", { cache: "no-cache" })).json();
  const fetchFunc = (name) => fetch(name, { cache: "no-cache", integrity: checksums[name] ?? "sha256-unlisted" });
  // So small a model is quick on the CPU. WebGL can lose its context, and then computes zeros.
  await tf.setBackend("cpu");
  return tf.loadGraphModel("model/model.json", { fetchFunc });
}

try {
  model = await load();
  element("status").textContent = "Running on TF.js";
} catch (error) {
  console.error(error);
  element("status").className = "failed";
  element("status").textContent =
    "The model's download failed or is damaged. Reload the page; if that does not help, run draw.py again.";
}
update();
