// Draws digits on the example page with the mouse, and prints what the page made of them.
// Usage: node draw_digits.cjs CHROMIUM URL SCREENSHOT
const { withBrowser } = require("../../tools/chromium.cjs");

const arc = (x, y, rx, ry, from, to) =>
  Array.from({ length: 15 }, (_, i) => {
    const angle = ((from + ((to - from) * i) / 14) * Math.PI) / 180;
    return [x + rx * Math.cos(angle), y + ry * Math.sin(angle)];
  });

// In fractions of the pad. The 7 is small and in a corner, and the 4 has two strokes.
const DIGITS = [
  [0, [arc(0.5, 0.5, 0.22, 0.33, -90, 275)]],
  [7, [[[0.08, 0.08], [0.26, 0.08], [0.14, 0.34]]]],
  [4, [[[0.38, 0.2], [0.28, 0.55], [0.74, 0.53]], [[0.64, 0.2], [0.6, 0.85]]]],
  [3, [[...arc(0.48, 0.34, 0.18, 0.15, -160, 95), ...arc(0.47, 0.65, 0.22, 0.17, -90, 160)]]],
];

const [executablePath, url, screenshot] = process.argv.slice(2);
withBrowser(executablePath, ["--disable-gpu"], async (browser) => {
  const page = await browser.newPage({ viewport: { width: 900, height: 620 } });
  const errors = [];
  const requests = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("request", (request) => requests.push(request.url()));
  await page.goto(url);
  await page.waitForFunction(() => !document.body.innerText.includes("Loading"));
  const guess = async () => {
    await page.evaluate(() => new Promise(requestAnimationFrame));
    return page.textContent("#guess");
  };
  const pad = await page.locator("#pad").boundingBox();
  const guesses = {};
  for (const [digit, strokes] of DIGITS) {
    await page.click("#clear");
    guesses.cleared = await guess();
    for (const points of strokes) {
      for (const [i, [x, y]] of points.entries()) {
        await page.mouse.move(pad.x + x * pad.width, pad.y + y * pad.height);
        if (i === 0) await page.mouse.down();
      }
      await page.mouse.up();
    }
    guesses[digit] = await guess();
  }
  await page.screenshot({ path: screenshot, animations: "disabled" });
  const status = await page.textContent("#status");
  console.log(JSON.stringify({ status, guesses, errors, requests }));
});
