// The browser's side of web.py: checks and times each runtime on the models in a folder.
"use strict";

const { TFJS, answerCalls } = require("../chromium.cjs");

// Runs in the page. Returns the milliseconds of each runtime in `labels`.
async function race({ labels, input: { values, shape, dtype }, want, seconds }) {
  const data = (dtype === "int32" ? Int32Array : Float32Array).from(values);
  const loaders = {
    "ONNX Runtime Web": async () => {
      const session = await ort.InferenceSession.create("/models/model.onnx");
      return async () => (await session.run({ x: new ort.Tensor(dtype, data, shape) })).output.data;
    },
    "TF.js": async () => {
      await tf.setBackend("wasm");
      const model = await tf.loadGraphModel("/models/tfjs/model.json");
      return async () => (await model.predictAsync({ x: tf.tensor(data, shape, dtype) })).output.data();
    },
    "LiteRT.js": async () => {
      const lite = await import("/npm/@litertjs/core/dist/index.js");
      await lite.loadLiteRt("/npm/@litertjs/core/wasm/");
      const model = await lite.loadAndCompile("/models/model.tflite", { accelerator: "wasm" });
      return async () => (await model.run([new lite.Tensor(data, shape)]))[0].data();
    },
  };
  const contenders = [];
  for (const label of labels) contenders.push({ label, run: await loaders[label](), times: [] });

  const allowed = 2e-3 * Math.max(...want.map(Math.abs));
  const deadline = performance.now() + 1000 * seconds;
  for (let round = 0; round < 12 || performance.now() < deadline; round++) {
    for (const { label, run, times } of contenders) {
      const start = performance.now();
      const got = await run();
      times.push(performance.now() - start);
      if (want.some((y, i) => !(Math.abs(y - got[i]) <= allowed))) throw new Error(`${label} differs from JAX`);
    }
  }
  // The browser optimises wasm and scripts while they run, so the first half does not count.
  const laterMedian = (times) => times.slice(times.length >> 1).sort((a, b) => a - b)[times.length >> 2];
  return Object.fromEntries(contenders.map(({ label, times }) => [label, laterMedian(times)]));
}

answerCalls(race, [...TFJS, "onnxruntime-web/dist/ort.wasm.min.js"], ["--disable-gpu"]);
