// Runs JavaScript modules in Chromium. Usage: node module_page.cjs CHROMIUM FOLDER < sources.json
// Their relative URLs are in FOLDER. Printed: what each one logs, or its error.
"use strict";

const { SOFTWARE_GPU, answerCalls } = require("../../tools/chromium.cjs");

// Runs in the page.
async function run(source) {
  // What a bundler and the app's own files would provide.
  const places = {
    '"@litertjs/core"': "@litertjs/core/dist/index.js",
    '"wasm/"': "@litertjs/core/wasm/",
    '"onnxruntime-web"': "onnxruntime-web/dist/ort.min.mjs",
    '"@tensorflow/tfjs"': "@tensorflow/tfjs/dist/tf.fesm.min.js",
  };
  for (const [name, file] of Object.entries(places)) source = source.replace(name, `"${location.origin}/npm/${file}"`);
  history.replaceState(null, "", "/models/");
  const logged = [];
  console.log = (x) => ArrayBuffer.isView(x) && logged.push(Array.from(x, Number));
  try {
    await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
    return logged;
  } catch (error) {
    return String(error);
  }
}

answerCalls(run, [], SOFTWARE_GPU);
