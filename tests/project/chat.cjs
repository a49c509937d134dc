// Chats with the example page, and prints what it said. Usage: node chat.cjs CHROMIUM URL SCREENSHOT
const { withBrowser } = require("../../tools/chromium.cjs");

const [executablePath, url, screenshot] = process.argv.slice(2);
withBrowser(executablePath, ["--disable-gpu"], async (browser) => {
  const page = await browser.newPage({ viewport: { width: 820, height: 560 } });
  const seen = { errors: [], requests: [] };
  page.setDefaultTimeout(180_000);
  page.on("pageerror", (error) => seen.errors.push(error.message));
  page.on("request", (request) => seen.requests.push(request.url()));
  await page.goto(url);
  await page.waitForSelector("#send:enabled, #status.failed");
  seen.status = await page.textContent("#status");
  if (await page.isDisabled("#send")) throw new Error(seen.status);
  seen.downloaded = await page.$eval("#download", (bar) => bar.value);
  const last = () => page.locator(".assistant").last().textContent();
  const ask = async (question) => {
    await page.fill("#question", question);
    await page.press("#question", "Enter");
  };
  const stopAfter = async (length) => {
    await page.waitForFunction((n) => (document.querySelector(".writing")?.textContent.length ?? n) >= n, length);
    await page.screenshot({ path: screenshot });
    if (await page.isVisible("#stop")) await page.click("#stop");
    await page.waitForSelector("#send:enabled");
    return last();
  };

  await ask("word ".repeat(600));
  await page.waitForSelector("#status.failed");
  seen.tooLong = await page.textContent("#status");
  await ask("<b>Hello</b>");
  await stopAfter(1);
  seen.markup = await page.locator(".user").textContent();
  await page.click("#clear");
  await ask("What is the capital of France?");
  seen.capital = await stopAfter(150);
  await ask("Give me three tips for a first visit there.");
  seen.stopped = await stopAfter(330);
  await page.waitForTimeout(500);
  seen.later = await last();
  seen.speed = await page.textContent("#speed");
  console.log(JSON.stringify(seen));
});
