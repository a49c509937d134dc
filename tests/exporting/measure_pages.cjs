// Opens each page of a folder at several widths, saves screenshots there, and prints the layout.
// Usage: node measure_pages.cjs CHROMIUM FOLDER WIDTH...
"use strict";

const fs = require("fs");
const path = require("path");
const { withBrowser } = require("../../tools/chromium.cjs");

// Runs in the page.
function layout() {
  const box = (element) => element.getBoundingClientRect();
  const plot = document.querySelector("svg");
  const rows = [...document.querySelectorAll("svg g")].map((row) => {
    const [name, error] = row.querySelectorAll("text");
    return { name, error, bar: row.querySelector("rect") };
  });
  const isLegible = ({ name, error, bar }, place) =>
    box(name).height >= 11 &&
    box(name).left >= box(plot).left &&
    box(name).right <= box(error).left &&
    box(name).bottom <= box(bar).top + 1 &&
    box(name).top >= (place ? box(rows[place - 1].bar).bottom : 0);
  return {
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    names: rows.filter(isLegible).map(({ name }) => name.textContent),
    injected: document.querySelectorAll("script, img, i").length,
  };
}

const [executablePath, folder, ...widths] = process.argv.slice(2);
withBrowser(executablePath, ["--disable-gpu"], async (browser) => {
  const page = await browser.newPage();
  const layouts = [];
  for (const file of fs.readdirSync(folder).filter((name) => name.endsWith(".html"))) {
    await page.setContent(fs.readFileSync(path.join(folder, file), "utf8"));
    for (const width of widths.map(Number)) {
      await page.setViewportSize({ width, height: 1400 });
      await page.screenshot({ path: path.join(folder, `${file}.${width}.png`) });
      layouts.push({ file, width, ...(await page.evaluate(layout)) });
    }
  }
  console.log(JSON.stringify(layouts));
});
