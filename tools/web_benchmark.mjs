// Times what `peers_benchmark.py networks FOLDER` wrote, in Chromium, on wasm with one thread.
// Usage: node tools/web_benchmark.mjs CHROMIUM FOLDER
import fs from "node:fs";
import { TFJS, serve, withBrowser } from "./chromium.cjs";

const [executablePath, folder] = process.argv.slice(2);
const LAUNCHES = 5;
const median = (list) => list.sort((a, b) => a - b)[list.length >> 1];

// Runs in the page.
async function race(base) {
  const { x, y, shape, dtype } = await (await fetch(`${base}/call.json`)).json();
  const data = (dtype === "int32" ? Int32Array : Float32Array).from(x);
  const lite = await import("/npm/@litertjs/core/dist/index.js");
  await Promise.all([tf.setBackend("wasm"), lite.loadLiteRt("/npm/@litertjs/core/wasm/")]);
  const session = await ort.InferenceSession.create(`${base}/model.onnx`);
  const graph = await tf.loadGraphModel(`${base}/tfjs/model.json`);
  const compiled = await lite.loadAndCompile(`${base}/fixed.tflite`, { accelerator: "wasm" });
  const runs = [
    async () => (await session.run({ x: new ort.Tensor(dtype, data, shape) })).output.data,
    async () => (await graph.predictAsync({ x: tf.tensor(data, shape, dtype) })).output.data(),
    async () => (await compiled.run([new lite.Tensor(data, shape)]))[0].data(),
  ];
  const times = runs.map(() => []);
  const allowed = 2e-3 * Math.max(...y.map(Math.abs));
  const deadline = performance.now() + 3000;
  for (let round = 0; round < 12 || performance.now() < deadline; round++) {
    for (const [place, run] of runs.entries()) {
      const start = performance.now();
      const got = await run();
      times[place].push(performance.now() - start);
      if (y.some((want, i) => !(Math.abs(want - got[i]) <= allowed))) throw new Error(`contender ${place} is wrong`);
    }
  }
  // The median of the later half, since the browser optimises wasm and scripts while they run.
  return times.map((list) => list.slice(list.length >> 1).sort((a, b) => a - b)[list.length >> 2]);
}

const url = await serve(folder, [...TFJS, "onnxruntime-web/dist/ort.wasm.min.js"]);
const names = fs.readdirSync(folder);
const means = [1, 1];
console.log("|  | ONNX Runtime Web | TF.js | LiteRT.js |\n| --- | --: | --: | --: |");
for (const name of names) {
  const inOnePage = async (browser) => {
    const page = await browser.newPage();
    await page.goto(url);
    return page.evaluate(race, `/models/${name}`);
  };
  // In some browser processes, one runtime or another takes up to twice as long throughout.
  const launches = [];
  while (launches.length < LAUNCHES) launches.push(await withBrowser(executablePath, ["--disable-gpu"], inOnePage));
  const [peer, ...ours] = [0, 1, 2].map((place) => median(launches.map((times) => times[place])));
  ours.forEach((ms, i) => (means[i] *= (ms / peer) ** (1 / names.length)));
  const cells = ours.map((ms) => `${ms.toFixed(1)} (${(ms / peer).toFixed(2)})`);
  console.log(`| ${name} | ${peer.toFixed(1)} | ${cells.join(" | ")} |`);
}
console.log(`| geometric mean |  | ${means.map((x) => x.toFixed(2)).join(" | ")} |`);
