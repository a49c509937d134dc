// Reads a model's weights for runtime.cjs. Those of a large model are then kept on disk, from where
// each kernel fetches the ones that it needs.
"use strict";

const fs = require("fs");
const path = require("path");

const LARGEST_KEPT = 1024;
const MOST_BYTES_AT_ONCE = 2 ** 30;
// By the id of a weight that is on disk, the function that reads it.
const readers = new WeakMap();

// V8 would let hundreds of megabytes of dead arrays pile up.
let uncollected = 0;
function makeRoom(bytes) {
  if ((uncollected += bytes) < 2 ** 25) return;
  uncollected = 0;
  gc();
}

// `move` is fs.readSync or fs.writeSync. Returns how many bytes there were.
function transfer(move, file, bytes, position) {
  let done = 0;
  for (let count = 1; count && done < bytes.length; done += count) {
    count = move(file, bytes, done, Math.min(bytes.length - done, MOST_BYTES_AT_ONCE), position + done);
  }
  return done;
}

// A whole weight at a time: TF.js copies all that it has of one whenever more arrives.
function stream(tf, shards, specs) {
  const widths = { uint8: 1, uint16: 2, float16: 2 };
  const pending = [...specs];
  let position = 0;
  function read(size) {
    makeRoom(3 * size);
    const bytes = new Uint8Array(size);
    for (let rest = bytes; rest.length; ) {
      const file = fs.openSync(shards[0]);
      const count = transfer(fs.readSync, file, rest, position);
      fs.closeSync(file);
      [rest, position] = [rest.subarray(count), count < rest.length ? 0 : position + count];
      if (rest.length) shards.shift();
    }
    return bytes;
  }
  function pull(controller) {
    if (!pending.length) return controller.close();
    const { shape, dtype, quantization } = pending.shift();
    const count = tf.util.sizeFromShape(shape);
    if (dtype !== "string") return controller.enqueue(read(count * (widths[quantization?.dtype] ?? tf.util.bytesPerElement(dtype))));
    for (let i = 0; i < count; i++) {
      const length = read(4);
      controller.enqueue(length);
      controller.enqueue(read(new DataView(length.buffer).getUint32(0, true)));
    }
  }
  return new ReadableStream({ pull }, { highWaterMark: 0 });
}

function leaveOnDisk(cpu, dataId) {
  Object.defineProperty(cpu.data.get(dataId), "values", { get: readers.get(dataId) });
}

// Runs `load` on the cpu backend, and returns its model. The file lies in `folder`, since the
// system's temporary folder may be in memory; it has no name, so it ends with the process.
async function onDisk(cpu, folder, load) {
  const name = path.join(folder, `.weights-${process.pid}`);
  const file = fs.openSync(name, "wx+");
  fs.unlinkSync(name);
  const { write } = cpu;
  let end = 0;
  cpu.write = (values, ...rest) => {
    const dataId = write.call(cpu, values, ...rest);
    if (!(values?.length > LARGEST_KEPT)) return dataId;
    const { constructor: Values, byteLength } = values;
    const start = end;
    end += transfer(fs.writeSync, file, new Uint8Array(values.buffer, values.byteOffset, byteLength), start);
    readers.set(dataId, () => {
      makeRoom(byteLength);
      const bytes = new Uint8Array(byteLength);
      transfer(fs.readSync, file, bytes, start);
      return new Values(bytes.buffer);
    });
    leaveOnDisk(cpu, dataId);
    return dataId;
  };
  try {
    return { model: await load(), close: () => fs.closeSync(file) };
  } catch (error) {
    fs.closeSync(file);
    throw error;
  } finally {
    cpu.write = write;
  }
}

// The wasm heap would keep every weight that a kernel has used, and a packed copy beside it.
function dropAfterEachKernel(engine) {
  const runKernel = engine.runKernel.bind(engine);
  engine.runKernel = (name, inputs, attrs) => {
    const results = runKernel(name, inputs, attrs);
    for (const { dataId } of Object.values(inputs).filter((x) => readers.has(x?.dataId))) {
      const [cpu, info] = [engine.findBackend("cpu"), engine.state.tensorInfo.get(dataId)];
      if (info.backend === cpu) continue;
      cpu.move(dataId, null, info.shape, info.dtype, info.backend.refCount(dataId));
      info.backend.disposeData(dataId, true);
      info.backend = cpu;
      leaveOnDisk(cpu, dataId);
    }
    return results;
  };
}

module.exports = { stream, onDisk, dropAfterEachKernel };
