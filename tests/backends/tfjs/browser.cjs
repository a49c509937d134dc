// Runs exported models on a page in Chromium. Usage: node browser.cjs CHROMIUM FOLDER < calls.json
// A call names a model in FOLDER, a backend and inputs; the outputs of each are printed as JSON.
"use strict";

const { SOFTWARE_GPU, TFJS, answerCalls } = require("../../../tools/chromium.cjs");

// Runs in the page.
async function predict({ model: name, backend, inputs }) {
  // Small tensors would otherwise be computed on the CPU.
  tf.env().set("WEBGL_CPU_FORWARD", false);
  if (!(await tf.setBackend(backend))) throw new Error(`the ${backend} backend did not start`);
  const model = await tf.loadGraphModel(`/models/${name}/model.json`);
  const feeds = Object.entries(inputs).map(([key, [data, dtype]]) => [key, tf.tensor(data, undefined, dtype)]);
  const outputs = await model.predictAsync(Object.fromEntries(feeds));
  const arrays = await Promise.all(Object.entries(outputs).map(async ([key, x]) => [key, await x.array()]));
  return Object.fromEntries(arrays);
}

answerCalls(predict, TFJS, SOFTWARE_GPU);
