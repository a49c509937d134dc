// Runs exported models in Chromium. Usage: node outcomes.cjs CHROMIUM FOLDER < calls.json
// Printed for each call: its one output, as strings since JSON has no NaN, or its error.
"use strict";

const { SOFTWARE_GPU, TFJS, answerCalls } = require("../../../tools/chromium.cjs");

// Runs in the page.
async function predict({ model: name, backend, inputs }) {
  if (!(await tf.setBackend(backend))) throw new Error(`the ${backend} backend did not start`);
  const model = await tf.loadGraphModel(`/models/${name}/model.json`);
  const feeds = Object.entries(inputs).map(([key, [data, dtype]]) => [key, tf.tensor(data, undefined, dtype)]);
  try {
    const { output } = await model.predictAsync(Object.fromEntries(feeds));
    return [...(await output.data())].map(String);
  } catch (error) {
    return String(error);
  }
}

answerCalls(predict, TFJS, SOFTWARE_GPU);
