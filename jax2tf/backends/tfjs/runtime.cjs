// The worker that runs models on TF.js. ../common/protocol.py describes its messages.
// Usage: node runtime.cjs TFJS_DIR [WASM_BACKEND_DIR]
"use strict";

const fs = require("fs");
const path = require("path");

// Standard output carries the replies, so nothing else may print there.
console.log = console.info = console.warn = console.error;

const [tfjsDir, wasmDir] = process.argv.slice(2);
const tf = require(tfjsDir);

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array, complex64: Float32Array };
const ASYNC_OPS = /^(Stateless)?(If|While)$|^(Where|Merge|ListDiff)$|^NonMaxSuppression|^TensorList/;
// Loaded models, by file and version. Two, so that a benchmark can alternate between a pair.
const models = new Map();
const MOST_MODELS = 2;

function unloadAllBut(count) {
  for (const [key, model] of [...models].slice(0, Math.max(models.size - count, 0))) {
    model.dispose();
    models.delete(key);
  }
}

async function select(backend) {
  if (tf.getBackend() === backend) return;
  unloadAllBut(0);
  if (backend === "wasm") require(wasmDir);
  if (!(await tf.setBackend(backend))) throw new Error("the backend did not start");
}

async function load(folder) {
  const file = path.join(folder, "model.json");
  const { ino, mtimeNs, size } = fs.statSync(file, { bigint: true });
  const key = [file, ino, mtimeNs, size].join();
  if (models.has(key)) return models.get(key);
  unloadAllBut(MOST_MODELS - 1);
  const readShard = (name) => new Uint8Array(fs.readFileSync(path.join(folder, name))).buffer;
  const artifacts = await tf.io.getModelArtifactsForJSON(JSON.parse(fs.readFileSync(file, "utf8")), (manifest) => [
    tf.io.getWeightSpecs(manifest),
    manifest.flatMap((group) => group.paths.map(readShard)),
  ]);
  models.set(key, tf.loadGraphModelSync(tf.io.fromMemorySync(artifacts)));
  delete artifacts.weightData; // The tensors have their own copy.
  return models.get(key);
}

function toTensor({ dtype, shape, data }) {
  const values = new ARRAYS[dtype](data.buffer);
  if (dtype !== "complex64") return tf.tensor(values, shape, dtype);
  const part = (offset) => tf.tensor(values.filter((_, i) => i % 2 === offset), shape);
  return tf.tidy(() => tf.complex(part(0), part(1)));
}

async function predict(model, feeds) {
  const names = model.outputNodes;
  const isAsync = model.artifacts.modelTopology.node.some((node) => ASYNC_OPS.test(node.op));
  const tensors = [isAsync ? await model.executeAsync(feeds, names) : model.execute(feeds, names)].flat();
  const outputs = [];
  for (const [i, tensor] of tensors.entries()) {
    const { dtype, shape } = tensor;
    const data = new Uint8Array(new ARRAYS[dtype](await tensor.data()).buffer);
    outputs.push({ name: names[i], dtype, shape, data });
  }
  tf.dispose(tensors);
  return outputs;
}

// With `rounds`, the reply has the seconds of that many further calls.
async function answer({ path: folder, backend, rounds, arrays }) {
  await select(backend);
  const model = await load(folder);
  const feeds = Object.fromEntries(arrays.map((array) => [array.name, toTensor(array)]));
  try {
    const reply = { arrays: await predict(model, feeds), seconds: [] };
    while (reply.seconds.length < rounds) {
      const start = performance.now();
      await predict(model, feeds);
      reply.seconds.push((performance.now() - start) / 1000);
    }
    return reply;
  } finally {
    tf.dispose(feeds);
  }
}

function read(count) {
  const bytes = Buffer.alloc(count);
  for (let done = 0; done < count; ) {
    const received = fs.readSync(0, bytes, done, Math.min(count - done, 2 ** 30));
    if (!received) process.exit(); // The parent has gone.
    done += received;
  }
  return bytes;
}

function receive() {
  const header = JSON.parse(read(read(4).readUInt32LE()));
  return { ...header, arrays: header.arrays.map((spec) => ({ ...spec, data: read(spec.bytes) })) };
}

async function send({ arrays, ...header }) {
  const specs = arrays.map(({ data, ...spec }) => ({ ...spec, bytes: data.length }));
  const text = Buffer.from(JSON.stringify({ ...header, arrays: specs }));
  const length = Buffer.alloc(4);
  length.writeUInt32LE(text.length);
  for (const bytes of [length, text, ...arrays.map(({ data }) => data)]) {
    await new Promise((resolve) => process.stdout.write(bytes, resolve));
  }
}

async function serve() {
  for (;;) {
    const request = receive();
    const reply = await answer(request).catch((error) => ({
      error: `on the ${request.backend} backend, ${error?.message ?? error}`,
      // After a trap, the WebAssembly heap cannot be trusted.
      fatal: !(error instanceof Error) || error instanceof WebAssembly.RuntimeError,
      arrays: [],
    }));
    await send(reply);
  }
}

serve();
