// Runs a folder of .onnx files on ONNX Runtime Web, and holds their cache.
const ZEROS = { float32: Float32Array, int32: Int32Array, int8: Int8Array, uint8: Uint8Array };

export async function loadRunner(files, card) {
  const signatures = ["decode", ...card.prefill_lengths.map((length) => `prefill_${length}`)];
  const [data, { env, InferenceSession, Tensor }, mjs, wasm, ...graphs] = await Promise.all([
    files.bytes("weights.data"),
    files.module("lib/ort.mjs"),
    ...["mjs", "wasm"].map((x) => files.url(`lib/ort-wasm-simd-threaded.${x}`)),
    ...signatures.map((name) => files.bytes(`${name}.onnx`)),
  ]);
  env.wasm.wasmPaths = { mjs, wasm };
  const sessions = {};
  for (const name of signatures) {
    sessions[name] = await InferenceSession.create(graphs.shift(), { externalData: [{ path: "weights.data", data }] });
  }
  const cache = {};
  for (const { name, type, shape } of sessions.decode.inputMetadata) {
    if (name in card.cache) cache[name] = new Tensor(new ZEROS[type](shape.reduce((a, b) => a * b, 1)), shape);
  }
  return async (signature, tokens, positions) => {
    const inputs = { ...cache, tokens: new Tensor(tokens, [1, tokens.length]), input_pos: new Tensor(positions) };
    const outputs = await sessions[signature].run(inputs);
    for (const name in cache) cache[name] = outputs[card.cache[name]];
    return outputs.logits?.data;
  };
}
