// Runs TF.js models for runtime.py. Usage: node --expose-gc runtime.cjs TFJS_DIR [WASM_BACKEND_DIR]
//
// A message, in either direction, is one line of JSON and then the bytes of its `tensors`.
"use strict";

const fs = require("fs");
const path = require("path");
const weights = require("./weights.cjs");

// Standard output carries the replies, so nothing else may print there.
console.log = console.info = console.warn = console.error;

const [tfjsDir, wasmDir] = process.argv.slice(2);
const tf = require(tfjsDir);

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array, complex64: Float32Array };
const ASYNC_OPS = /^(Stateless)?(If|While)$|^(Where|Merge|ListDiff)$|^NonMaxSuppression|^TensorList/;
const CACHED_MODELS = 4;
const models = new Map();
weights.dropAfterEachKernel(tf.engine());

function forget(key) {
  const { model, close } = models.get(key) ?? {};
  model?.dispose();
  close?.();
  models.delete(key);
}

// From `large` bytes of weights on, they stay on disk, and serve both backends.
async function load(folder, backend, large) {
  const file = path.join(folder, "model.json");
  const { ino, mtimeNs, size } = fs.statSync(file, { bigint: true });
  const version = [ino, mtimeNs, size].join();
  const keys = [backend, ...(large === null ? [] : ["disk"])].map((place) => [place, file].join());
  let key = keys.find((key) => models.get(key)?.version === version);
  if (!key) {
    keys.forEach(forget);
    if (models.size === CACHED_MODELS) forget(models.keys().next().value);
    const json = JSON.parse(fs.readFileSync(file, "utf8"));
    const shards = json.weightsManifest.flatMap((group) => group.paths.map((name) => path.join(folder, name)));
    const weightSpecs = tf.io.getWeightSpecs(json.weightsManifest);
    const isLarge = large !== null && 4 * tf.util.sum(weightSpecs.map(({ shape }) => tf.util.sizeFromShape(shape))) >= large;
    key = keys[Number(isLarge)];
    const artifacts = { ...json, weightSpecs, getWeightStream: () => weights.stream(tf, shards, weightSpecs) };
    const read = () => tf.loadGraphModel({ load: async () => artifacts });
    await select(isLarge ? "cpu" : backend);
    const loaded = isLarge ? await weights.onDisk(tf.backend(), folder, read) : { model: await read() };
    models.set(key, { version, ...loaded });
  }
  await select(backend);
  return models.get(key).model;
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
