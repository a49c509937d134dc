// Runs .tflite files on LiteRT.js in Chromium. Usage: node litert_web.cjs CHROMIUM FOLDER < runs.json
// A run names a file in FOLDER, an accelerator and calls. Printed: their outputs, or the error.
"use strict";

const { SOFTWARE_GPU, answerCalls } = require("../../tools/chromium.cjs");

// Runs in the page.
async function run({ file, accelerator, calls, jspi }) {
  const lite = await import("/npm/@litertjs/core/dist/index.js");
  await (lite.getGlobalLiteRtPromise() ?? lite.loadLiteRt("/npm/@litertjs/core/wasm/", { jspi }));
  const arrays = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };
  try {
    const model = await lite.loadAndCompile(`/models/${file}`, { accelerator });
    const outputs = [];
    for (const [signature, inputs] of calls) {
      const tensors = Object.entries(inputs).map(([name, [data, shape, dtype]]) => [name, new lite.Tensor(new arrays[dtype](data), shape)]);
      const results = Object.entries(await model.run(signature, Object.fromEntries(tensors)));
      outputs.push(Object.fromEntries(await Promise.all(results.map(async ([name, y]) => [name, [...(await y.data())]]))));
    }
    const seen = { outputs, accelerator: model.options.accelerator, whole: model.isFullyAccelerated };
    model.delete();
    return seen;
  } catch (error) {
    return { error: String(error) };
  }
}

answerCalls(run, [], [...SOFTWARE_GPU, "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]);
