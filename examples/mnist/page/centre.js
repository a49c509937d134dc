// MNIST's digits fit a 20x20 box, and have their centre of mass in the middle of a 28x28 image.
// A model that was trained on them reads a drawing well only in that form.
const SIZE = 28;
const BOX = 20;
const PEN = 2.4;
// Drawn large and then averaged, which gives the grey edges of a scan.
const DETAIL = 4;

/** Draws strokes, each a list of [x, y] points. */
export function trace(context, strokes, width) {
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  context.strokeStyle = "white";
  context.beginPath();
  for (const points of strokes) {
    context.moveTo(points[0][0] + 0.01, points[0][1]); // So that a tap leaves a dot.
    for (const point of points) context.lineTo(...point);
  }
  context.stroke();
}

function render(strokes, scale, [x, y]) {
  const side = SIZE * DETAIL;
  const context = new OffscreenCanvas(side, side).getContext("2d", { willReadFrequently: true });
  context.translate(side / 2, side / 2);
  context.scale(scale * DETAIL, scale * DETAIL);
  context.translate(-x, -y);
  trace(context, strokes, PEN / scale);
  const { data } = context.getImageData(0, 0, side, side);
  const pixels = new Float32Array(SIZE * SIZE);
  for (let i = 0; i < side * side; i++) {
    const [row, column] = [Math.floor(i / side / DETAIL), Math.floor((i % side) / DETAIL)];
    pixels[row * SIZE + column] += data[4 * i + 3] / 255 / DETAIL ** 2;
  }
  return pixels;
}

/** The strokes as 28x28 values from 0 to 1, whatever their size and place. */
export function centred(strokes) {
  const points = strokes.flat();
  const ranges = [0, 1].map((axis) => {
    const values = points.map((point) => point[axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const scale = (BOX - PEN) / Math.max(1, ...ranges.map(([low, high]) => high - low));
  const middle = ranges.map(([low, high]) => (low + high) / 2);

  let mass = 0;
  const moments = [0, 0];
  render(strokes, scale, middle).forEach((ink, i) => {
    mass += ink;
    moments[0] += ink * ((i % SIZE) + 0.5 - SIZE / 2);
    moments[1] += ink * (Math.floor(i / SIZE) + 0.5 - SIZE / 2);
  });
  return render(strokes, scale, middle.map((at, axis) => at + moments[axis] / mass / scale));
}
