// Runs TF.js models on a page in Chromium. Usage: node tfjs_page.cjs CHROMIUM FOLDER < calls.json
// tfjs_page.py describes a call and its outcome.
"use strict";

const { SOFTWARE_GPU, TFJS, answerCalls } = require("../../tools/chromium.cjs");

// Runs in the page.
async function predict({ model: name, backend, inputs, method, cpuForward }) {
  tf.env().set("WEBGL_CPU_FORWARD", cpuForward);
  if (!(await tf.setBackend(backend))) throw new Error(`the ${backend} backend did not start`);
  const model = await tf.loadGraphModel(`/models/${name}/model.json`);
  const feeds = Object.entries(inputs).map(([key, [data, dtype]]) => [key, tf.tensor(data, undefined, dtype)]);
  const before = tf.memory().numTensors;
  const outcome = { outputs: {}, error: null };
  try {
    for (const [key, x] of Object.entries(await model[method](Object.fromEntries(feeds)))) {
      // As strings, since JSON has no NaN.
      outcome.outputs[key] = [[...(await x.data())].map(String), x.shape];
    }
  } catch (error) {
    outcome.error = error.message;
  }
  return { ...outcome, made: tf.memory().numTensors - before };
}

answerCalls(predict, TFJS, SOFTWARE_GPU);
