// Chromium, and a page that has the web runtimes, for the tests and the benchmark.
"use strict";

const fs = require("fs");
const http = require("http");
const path = require("path");
const { chromium } = require("playwright-core");

const OFFLINE = `--disable-quic --no-first-run --disable-background-networking
  --disable-component-update --disable-sync`.split(/\s+/);
const TYPES = { ".wasm": "application/wasm", ".js": "text/javascript", ".mjs": "text/javascript" };
const TFJS = ["@tensorflow/tfjs/dist/tf.min.js", "@tensorflow/tfjs-backend-wasm/dist/tf-backend-wasm.min.js"];
// WebGL in software, so that no GPU is needed.
const SOFTWARE_GPU = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"];

async function withBrowser(executablePath, flags, work) {
  const browser = await chromium.launch({ executablePath, args: [...flags, ...OFFLINE] });
  try {
    return await work(browser);
  } finally {
    await browser.close();
  }
}

// Returns the address of a page with these scripts. It has `folder` at /models and packages at /npm.
async function serve(folder, scripts) {
  const roots = { models: folder, npm: path.join(__dirname, "../node_modules") };
  const page = `<!doctype html><title>jax2tf</title>
<script type="importmap">{"imports": {"@litertjs/wasm-utils": "/npm/@litertjs/wasm-utils/dist/index.js"}}</script>
${scripts.map((name) => `<script src="/npm/${name}"></script>`).join("")}`;
  const server = http.createServer((request, response) => {
    const [, root, ...rest] = new URL(request.url, "http://localhost").pathname.split("/");
    if (!root) return response.setHeader("Content-Type", "text/html").end(page);
    const file = Object.hasOwn(roots, root) && path.join(roots[root], ...rest.map((x) => path.basename(decodeURIComponent(x))));
    if (!file || !fs.existsSync(file)) return response.writeHead(404).end();
    response.setHeader("Content-Type", TYPES[path.extname(file)] ?? "application/octet-stream");
    fs.createReadStream(file).pipe(response);
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  return `http://127.0.0.1:${server.unref().address().port}/`;
}

// For `node SCRIPT CHROMIUM FOLDER < calls.json`: prints what `inPage` returns for each call.
async function answerCalls(inPage, scripts, flags) {
  const [executablePath, folder] = process.argv.slice(2);
  const calls = JSON.parse(fs.readFileSync(0, "utf8"));
  await withBrowser(executablePath, flags, async (browser) => {
    const address = await serve(folder, scripts);
    const open = async () => {
      const page = await browser.newPage();
      page.on("console", (message) => console.error(message.text()));
      await page.goto(address);
      return page;
    };
    let page = await open();
    const answers = [];
    for (const call of calls) {
      // A page is the first process that Linux kills when memory is short. A call that itself
      // crashes the page does so again, and that fails.
      const again = async (error) => {
        if (!/crashed/.test(error.message)) throw error;
        console.error(`${error.message}; trying the call once more`);
        await page.close();
        page = await open();
        return page.evaluate(inPage, call);
      };
      answers.push(await page.evaluate(inPage, call).catch(again));
    }
    console.log(JSON.stringify(answers));
  });
}

module.exports = { SOFTWARE_GPU, TFJS, answerCalls, serve, withBrowser };
