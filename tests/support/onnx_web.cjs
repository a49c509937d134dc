// Runs .onnx files on ONNX Runtime Web in Chromium. Usage: node onnx_web.cjs CHROMIUM FOLDER < runs.json
// A run names a file in FOLDER, that of its weights if any, and calls. Printed: their outputs, or the error.
"use strict";

const { answerCalls } = require("../../tools/chromium.cjs");

// Runs in the page.
async function run({ file, weights, calls }) {
  const tensor = ([data, shape, dtype]) => new ort.Tensor(dtype, dtype.endsWith("int64") ? data.map(BigInt) : data, shape);
  const listed = ({ data, dims, type }) => [Array.from(data, Number), dims, type];
  const each = (arrays, change) => Object.fromEntries(Object.entries(arrays).map(([name, x]) => [name, change(x)]));
  const externalData = weights ? [{ path: weights.split("/").pop(), data: `/models/${weights}` }] : [];
  try {
    const session = await ort.InferenceSession.create(`/models/${file}`, { externalData });
    const outputs = [];
    for (const inputs of calls) outputs.push(each(await session.run(each(inputs, tensor)), listed));
    await session.release();
    return { outputs };
  } catch (error) {
    return { error: String(error) };
  }
}

answerCalls(run, ["onnxruntime-web/dist/ort.min.js"], ["--disable-gpu"]);
