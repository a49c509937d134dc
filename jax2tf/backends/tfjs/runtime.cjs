// Runs TF.js models for runtime.py. Usage: node --expose-gc runtime.cjs TFJS_DIR [WASM_BACKEND_DIR]
//
// A message, in either direction, is one line of JSON and then the bytes of its `tensors`.
"use strict";

const fs = require("fs");
const path = require("path");

// Standard output carries the replies, so nothing else may print there.
console.log = console.info = console.warn = console.error;

const [tfjsDir, wasmDir] = process.argv.slice(2);
const tf = require(tfjsDir);

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array, complex64: Float32Array };
const BYTES = { bool: 1, uint8: 1, uint16: 2, float16: 2, complex64: 8 };
const ASYNC_OPS = /^(Stateless)?(If|While)$|^(Where|Merge|ListDiff)$|^NonMaxSuppression|^TensorList/;
const CACHED_MODELS = 4;
const models = new Map();
// The weights of a large model, which visit the wasm heap one kernel at a time.
const visiting = new Set();

// V8 would let hundreds of megabytes of dead arrays pile up.
let uncollected = 0;
function discarded(bytes) {
  if ((uncollected += bytes) < 2 ** 25) return;
  uncollected = 0;
  gc();
}

// In the heap, XNNPACK would hold a packed copy beside every weight.
const engine = tf.engine();
const runKernel = engine.runKernel.bind(engine);
engine.runKernel = (name, inputs, attrs) => {
  const results = runKernel(name, inputs, attrs);
  for (const { dataId, size } of Object.values(inputs).filter(Boolean)) {
    const isAway = visiting.has(dataId) && engine.state.tensorInfo.get(dataId).backend !== tf.findBackend("cpu");
    if (!isAway) continue;
    discarded(4 * size);
    engine.moveData(tf.findBackend("cpu"), dataId);
  }
  return results;
};

// A whole weight at a time: TF.js copies all that it has of one whenever more arrives.
function weightStream(files, specs) {
  const sizes = specs.map(({ shape, dtype, quantization }) => tf.util.sizeFromShape(shape) * (BYTES[quantization?.dtype ?? dtype] ?? 4));
  let position = 0;
  function pull(stream) {
    if (!sizes.length) return stream.close();
    discarded(3 * sizes[0]);
    const weight = new Uint8Array(sizes.shift());
    for (let filled = 0; filled < weight.length; ) {
      const file = fs.openSync(files[0]);
      const count = fs.readSync(file, weight, filled, weight.length - filled, position);
      fs.closeSync(file);
      [filled, position] = [filled + count, count && position + count];
      if (!count) files.shift();
    }
    stream.enqueue(weight);
  }
  return new ReadableStream({ pull }, { highWaterMark: 0 });
}

async function load(folder, backend, isLarge) {
  const file = path.join(folder, "model.json");
  const { ino, mtimeNs, size } = fs.statSync(file, { bigint: true });
  const key = [isLarge ? "any" : backend, ino, mtimeNs, size, file].join();
  if (!models.has(key)) {
    if (models.size === CACHED_MODELS) {
      const [oldest] = models.keys();
      models.get(oldest).dispose();
      models.delete(oldest);
    }
    const json = JSON.parse(fs.readFileSync(file, "utf8"));
    const shards = json.weightsManifest.flatMap((group) => group.paths.map((name) => path.join(folder, name)));
    await select(isLarge ? "cpu" : backend);
    const weightSpecs = tf.io.getWeightSpecs(json.weightsManifest);
    const artifacts = { ...json, weightSpecs, getWeightStream: () => weightStream(shards, weightSpecs) };
    const model = await tf.loadGraphModel({ load: async () => artifacts });
    const weights = Object.values(model.weights).flat();
    for (const weight of isLarge ? weights : []) if (weight.size > 1024) visiting.add(weight.dataId);
    models.set(key, model);
  }
  await select(backend);
  return models.get(key);
}

async function select(backend) {
  if (backend === "wasm") require(wasmDir);
  if (tf.getBackend() !== backend && !(await tf.setBackend(backend))) {
    throw new Error(`the ${backend} backend did not start`);
  }
}

function toTensor({ dtype, shape }, bytes) {
  const values = new ARRAYS[dtype](new Uint8Array(bytes).buffer);
  if (dtype !== "complex64") return tf.tensor(values, shape, dtype);
  const part = (offset) => tf.tensor(values.filter((_, i) => i % 2 === offset), shape);
  return tf.tidy(() => tf.complex(part(0), part(1)));
}

async function predict(model, feeds) {
  const names = model.outputNodes;
  const isAsync = model.artifacts.modelTopology.node.some((node) => ASYNC_OPS.test(node.op));
  const result = isAsync ? await model.executeAsync(feeds, names) : model.execute(feeds, names);
  const tensors = [result].flat();
  const outputs = [];
  for (const [i, tensor] of tensors.entries()) {
    const { dtype, shape } = tensor;
    const bytes = Buffer.from(new ARRAYS[dtype](await tensor.data()).buffer);
    outputs.push([{ name: names[i], dtype, shape, bytes: bytes.length }, bytes]);
  }
  tf.dispose(tensors);
  return outputs;
}

async function answer({ folder, backend, large, rounds, tensors }, buffers) {
  const model = await load(folder, backend, large);
  const feeds = Object.fromEntries(tensors.map((spec, i) => [spec.name, toTensor(spec, buffers[i])]));
  try {
    const outputs = await predict(model, feeds);
    const seconds = [];
    while (seconds.length < rounds) {
      const start = performance.now();
      await predict(model, feeds);
      seconds.push((performance.now() - start) / 1000);
    }
    return [{ seconds, tensors: outputs.map(([spec]) => spec) }, outputs.map(([, bytes]) => bytes)];
  } finally {
    tf.dispose(feeds);
  }
}

async function serve() {
  const chunks = process.stdin[Symbol.asyncIterator]();
  let pending = Buffer.alloc(0);

  // Reads until `end` finds where the wanted bytes stop; null once the caller has gone.
  async function read(end) {
    const parts = [];
    for (let taken = 0; ; ) {
      const stop = end(pending, taken);
      parts.push(stop < 0 ? pending : pending.subarray(0, stop));
      if (stop >= 0) {
        pending = pending.subarray(stop);
        return Buffer.concat(parts);
      }
      taken += pending.length;
      const next = await chunks.next();
      if (next.done) return null;
      pending = next.value;
    }
  }
  const readLine = () => read((chunk) => (chunk.includes(10) ? chunk.indexOf(10) + 1 : -1));
  const readBytes = (count) => read((chunk, taken) => (taken + chunk.length < count ? -1 : count - taken));

  for (let line; (line = await readLine()); ) {
    const request = JSON.parse(line);
    const buffers = [];
    for (const { bytes } of request.tensors) buffers.push(await readBytes(bytes));
    const [reply, payload] = await answer(request, buffers).catch((error) => [
      // After a trap, the WebAssembly heap cannot be trusted.
      { error: String(error?.message ?? error), fatal: !(error instanceof Error) || error instanceof WebAssembly.RuntimeError, tensors: [] },
      [],
    ]);
    process.stdout.write(JSON.stringify(reply) + "\n");
    for (const bytes of payload) process.stdout.write(bytes);
  }
}

serve();
