// Calls `predict` on a page in Chromium. Usage: node refusals.cjs CHROMIUM FOLDER < calls.json
// A call names a backend and inputs for the model in FOLDER. Printed: its output, or its error.
"use strict";

const { SOFTWARE_GPU, TFJS, answerCalls } = require("../../../tools/chromium.cjs");

// Runs in the page.
async function predict({ backend, inputs }) {
  tf.env().set("WEBGL_CPU_FORWARD", false);
  if (!(await tf.setBackend(backend))) throw new Error(`the ${backend} backend did not start`);
  const model = await tf.loadGraphModel("/models/model.json");
  const feeds = Object.fromEntries(Object.entries(inputs).map(([name, x]) => [name, tf.tensor(x)]));
  const before = tf.memory().numTensors;
  try {
    const { output } = model.predict(feeds);
    return { output: await output.array(), made: tf.memory().numTensors - before };
  } catch (error) {
    return { error: error.message, made: tf.memory().numTensors - before };
  }
}

answerCalls(predict, TFJS, SOFTWARE_GPU);
