// Uses chat pages in a browser, and prints what they did. Usage: node chat_page.cjs BROWSER < jobs.json
// A job names a function below, a page's address and its arguments.
const { withBrowser } = require("../../tools/chromium.cjs");

// Runs in the page. Records each answer's tokens, and lets a test hold the worker after some steps.
function watch() {
  Object.assign(window, { answers: [], steps: Infinity, held: [] });
  const post = Worker.prototype.postMessage;
  Worker.prototype.postMessage = function (request) {
    const send = () => post.call(this, request);
    if (request.id === 1 && request.question) this.addEventListener("message", ({ data }) => (answers[data.id - 1] = data.tokens ?? answers[data.id - 1] ?? []));
    steps-- > 0 ? send() : held.push(send);
  };
  window.allow = (count) => {
    steps = count;
    held.splice(0).forEach((send) => send());
  };
  const wait = setTimeout;
  if (location.hash === "#impatient") window.setTimeout = (work, ms) => wait(work, ms / 20);
}

const texts = (page, selector) => page.locator(selector).allTextContents();
const idle = (page) => page.waitForSelector("#send:enabled");
const heldUp = (page) => page.waitForFunction(() => held.length);
async function send(page, text) {
  await page.fill("#question", text);
  await page.press("#question", "Enter");
}

const jobs = {
  async load(page) {
    await page.waitForSelector("#send:enabled, #status.failed");
    await page.waitForTimeout(150); // For progress that would replace an error.
    return { status: await page.textContent("#status"), ready: await page.isEnabled("#send") };
  },

  async converse(page, questions) {
    await idle(page);
    for (const question of questions) await send(page, question).then(() => idle(page));
    return {
      ...(await page.evaluate(() => ({ answers, threads: crossOriginIsolated }))),
      asked: await texts(page, ".user"),
      notes: await texts(page, ".note"),
      forgotten: await texts(page, ".user.forgotten"),
      spoken: await page.textContent("#spoken"),
    };
  },

  async sample(page) {
    await idle(page);
    for (const _ of "123") await send(page, "Hello").then(() => idle(page)).then(() => page.click("#clear"));
    return { answers: await page.evaluate(() => answers) };
  },

  async use(page, url) {
    const seen = { secure: await page.evaluate(() => Boolean(crypto.subtle)) };
    await idle(page);
    await send(page, "x".repeat(999));
    await page.waitForSelector("#status.failed");
    seen.tooLong = [await page.textContent("#status"), (await page.inputValue("#question")).length];
    const limit = Number(seen.tooLong[0].match(/\d+/)[0]);
    seen.accepted = [];
    for (const length of [limit + 1, limit]) {
      await send(page, "x".repeat(length)).then(() => idle(page));
      seen.accepted.push((await texts(page, ".user")).length);
    }
    await page.click("#clear");

    await page.fill("#question", "にほ");
    await page.dispatchEvent("#question", "keydown", { key: "Enter", isComposing: true });
    await page.press("#question", "Shift+Enter");
    seen.unsent = await page.inputValue("#question");

    await page.evaluate(() => allow(2));
    await page.fill("#question", "<b>Hello</b>");
    await page.dblclick("#send");
    await heldUp(page);
    seen.runsAfterDoubleClick = await page.isVisible("#stop");
    await page.fill("#question", "draft");
    await page.click("#stop");
    seen.stopped = [await texts(page, ".user"), await page.inputValue("#question"), await texts(page, ".note")];
    seen.focus = await page.evaluate(() => document.activeElement.id);

    const more = (count) => page.evaluate((n) => allow(n), count).then(() => heldUp(page));
    const scroll = () => page.$eval("main", (x) => [x.scrollTop, x.scrollHeight - x.clientHeight]);
    await page.evaluate(() => allow(22));
    await send(page, url).then(() => heldUp(page));
    await page.setViewportSize({ width: 390, height: 400 }); // As when a keyboard opens.
    await more(1);
    seen.following = await scroll();
    await page.$eval("main", (x) => (x.scrollTop = 10));
    await more(3);
    seen.reading = await scroll();
    await page.press("#question", "Escape");
    const shown = await texts(page, ".assistant");
    await page.evaluate(() => allow(Infinity));
    await page.waitForTimeout(100);
    seen.staysStopped = `${await texts(page, ".assistant")}` === `${shown}`;
    seen.tags = await page.$$eval(".assistant *", (all) => [...new Set(all.map((x) => x.localName))].sort());
    seen.links = await page.$$eval("main a", (all) => [...new Set(all.map((x) => x.href))]);
    seen.overflow = await page.$$eval("html, main, .user, .assistant", (all) => Math.max(...all.map((x) => x.scrollWidth - x.clientWidth)));
    return seen;
  },
};

// Each job has a tab of its own, since Firefox reports the downloads that leaving a page aborts.
async function inTab(context, [job, url, ...rest]) {
  const page = await context.newPage();
  const errors = [];
  // Firefox reports a wrong hash as an error of the page, though that handles it.
  page.on("pageerror", ({ message }) => message.includes("integrity") || errors.push(message));
  page.on("console", (message) => console.error(message.text()));
  page.on("request", (x) => /^(data:|blob:|http:..(127.0.0.1|plain.test):)/.test(x.url()) || errors.push(x.url()));
  await page.goto(url);
  const seen = { ...(await jobs[job](page, ...rest)), errors: [...errors] };
  await page.close();
  return seen;
}

async function work(browser) {
  const context = await browser.newContext({ viewport: { width: 390, height: 600 } });
  const results = {};
  context.setDefaultTimeout(120_000);
  await context.addInitScript(watch);
  for (const [name, job] of Object.entries(JSON.parse(require("fs").readFileSync(0, "utf8")))) {
    results[name] = await inTab(context, job);
  }
  console.log(JSON.stringify(results));
}

// The test's own server has this name too, under which it is no secure context.
const PLAIN = "plain.test";
const executablePath = process.argv[2];
if (/firefox/.test(executablePath)) {
  // An older release: 1.66 sends a command that Firefox does not have yet.
  const { firefox } = require("playwright-for-firefox");
  const firefoxUserPrefs = { "network.dns.localDomains": PLAIN };
  firefox.launch({ channel: "moz-firefox", executablePath, firefoxUserPrefs }).then((x) => work(x).finally(() => x.close()));
} else {
  withBrowser(executablePath, ["--disable-gpu", `--host-resolver-rules=MAP ${PLAIN} 127.0.0.1`], work);
}
