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

const FAULTS = {
  missing: ["**/model.json", (route) => route.fulfill({ status: 404 })],
  cut: ["**/*.bin", (route, body) => route.fulfill({ body: body.subarray(0, -400) })],
  flipped: ["**/*.bin", (route, body) => route.fulfill({ body: body.fill(~body[999], 999, 1000) })],
};

const [executablePath, url, screenshot] = process.argv.slice(2);
withBrowser(executablePath, ["--disable-gpu"], async (browser) => {
  const page = await browser.newPage({ viewport: { width: 900, height: 620 } });
  const seen = { errors: [], requests: [], guesses: {}, offScreen: [], faults: {} };
  page.on("pageerror", (error) => seen.errors.push(error.message));
  page.on("request", (request) => seen.requests.push(request.url()));
  const open = async () => {
    await page.goto(url);
    await page.waitForFunction(() => !document.body.innerText.includes("Loading"));
    return page.textContent("#status");
  };
  const guess = async (strokes) => {
    await page.dispatchEvent("#clear", "click");
    const pad = await page.locator("#pad").boundingBox();
    for (const points of strokes) {
      for (const [i, [x, y]] of points.entries()) {
        await page.mouse.move(pad.x + x * pad.width, pad.y + y * pad.height);
        if (i === 0) await page.mouse.down();
      }
      await page.mouse.up();
    }
    await page.evaluate(() => new Promise(requestAnimationFrame));
    return page.textContent("#guess");
  };
  const seven = DIGITS[1][1];

  seen.status = await open();
  for (const [digit, strokes] of DIGITS) seen.guesses[digit] = await guess(strokes);
  await page.screenshot({ path: screenshot, animations: "disabled" });
  seen.guesses.cleared = await guess([]);

  // This loses every context of the page, as a reset of the driver does.
  await (await browser.newBrowserCDPSession()).send("Browser.crashGpuProcess");
  for (const [width, height] of [[320, 568], [568, 320]]) {
    await page.setViewportSize({ width, height });
    seen.guesses[`${width}x${height}`] = await guess(seven);
    await page.evaluate(() => scrollTo(0, 0));
    for (const id of ["#pad", "#clear", "#guess", "#bars"]) {
      const box = await page.locator(id).boundingBox();
      if (box.x + box.width > width || box.y + box.height > height) seen.offScreen.push([id, width]);
    }
  }

  for (const [name, [files, answer]] of Object.entries(FAULTS)) {
    await page.route(files, async (route) => answer(route, await (await route.fetch()).body()));
    seen.faults[name] = [await open(), await guess(seven)];
    await page.unrouteAll();
  }
  await page.route("**/*.bin", () => {});
  await page.goto(url, { waitUntil: "domcontentloaded" });
  seen.stalled = [await page.innerText("#status")];
  await page.evaluate(() => document.getAnimations().forEach((each) => each.finish()));
  seen.stalled.push(await page.innerText("#status"));
  console.log(JSON.stringify(seen));
});
