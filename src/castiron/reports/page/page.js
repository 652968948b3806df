// Without this script the page still reads well: every kernel is listed, and the links jump to them.
"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const TOKENS = /(\/\/ .*|# .*)|\b(void|for|if|else|const|return|def|in|import|static|typedef)\b|\b(\d[\w.]*)|\b(\w+)(?=\()/g;
const CLASSES = ["comment", "keyword", "literal", "called"];

function colour(block) {
  const text = block.textContent, parts = document.createDocumentFragment();
  let end = 0;
  for (const found of text.matchAll(TOKENS)) {
    const span = document.createElement("span");
    span.className = CLASSES[found.slice(1).findIndex(Boolean)];
    span.textContent = found[0];
    parts.append(text.slice(end, found.index), span);
    end = found.index + found[0].length;
  }
  block.replaceChildren(parts, text.slice(end));
  block.classList.add("coloured");
}

function choose(number) {
  const panel = document.getElementById("k" + number);
  if (!panel) return;
  for (const element of all(".chosen")) element.classList.remove("chosen");
  for (const element of [panel, ...all(`[data-kernel="${number}"]`)]) element.classList.add("chosen");
  all(".source:not(.coloured)", panel).forEach(colour);
}

const named = () => /^#k(\d+)$/.exec(location.hash)?.[1];

document.addEventListener("click", (event) => {
  const marked = event.target.closest("[data-kernel]");
  const number = (marked ?? event.target.closest(".line")?.querySelector(".chip"))?.dataset.kernel;
  if (number === undefined) return;
  event.preventDefault(); // the panel is beside the lists, so the page needn't move
  history.pushState(null, "", "#k" + number);
  choose(number);
});
window.addEventListener("popstate", () => choose(named()));
document.body.classList.add("linked");
choose(named() ?? document.querySelector("tr[data-kernel]")?.dataset.kernel);
