// Runs a .tflite file on LiteRT.js, and holds its cache.
const ZEROS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };

async function loadRuntime(files) {
  // A worker has no import map, so the library gets its one import by address.
  const [source, utils] = await Promise.all([files.text("lib/litert.js"), files.url("lib/wasm-utils.js")]);
  const linked = new Blob([source.replace('"@litertjs/wasm-utils"', `"${utils}"`)], { type: "text/javascript" });
  const lite = await import(URL.createObjectURL(linked));
  const build = !(await lite.supportsFeature("relaxedSimd")) ? "_compat" : crossOriginIsolated ? "_threaded" : "";
  const [script, wasm] = await Promise.all(["js", "wasm"].map((x) => files.url(`lib/litert_wasm${build}_internal.${x}`)));
  self.Module = { locateFile: () => wasm, mainScriptUrlOrBlob: script };
  await lite.loadLiteRt(`${script}#.js`); // It takes any other ending for a folder.
  return lite;
}

export async function loadRunner(files, card) {
  const [bytes, { loadAndCompile, Tensor }] = await Promise.all([files.bytes("model.tflite"), loadRuntime(files)]);
  const model = await loadAndCompile(bytes, { accelerator: "wasm" });
  const cache = {};
  for (const { name, dtype, shape } of model.signatures.decode.getInputDetails()) {
    if (name in card.cache) cache[name] = new Tensor(new ZEROS[dtype](shape.reduce((a, b) => a * b, 1)), shape);
  }
  return async (signature, tokens, positions) => {
    const inputs = { ...cache, tokens: new Tensor(tokens, [1, tokens.length]), input_pos: new Tensor(positions) };
    const outputs = await model.run(signature, inputs);
    for (const name in cache) cache[name] = outputs[card.cache[name]];
    const logits = outputs.logits?.toTypedArray();
    for (const tensor of [...Object.values(inputs), outputs.logits]) tensor?.delete();
    return logits;
  };
}
