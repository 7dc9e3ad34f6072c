// The blocks of a light Markdown, as DOM nodes. The text may end anywhere, as it is still streaming.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";
import { math } from "./math.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const MATHS = /^ *(\$\$|\\\[)(?!.*(?:\$\$|\\\]))(.*)/; // one that ends on its first line is inline's
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const UNDERLINE = /^={3,} *$/;
const RULE = /^ *([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+•]|(\d{1,9})[.)]) +/;
const TASK = /^\[([ xX])\] /;
const CELL = /(?:\\.|`[^`]{1,999}`|[^|])*(?:\||$)/g; // a bar within code parts no cells
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
const MAX_DEPTH = 12; // a model that repeats "> " for ever must not exhaust the stack

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

// A reader is given the lines and a place in them. If its kind of block starts there, it returns
// the node and the place after it.
const READERS = [code, maths, heading, rule, quote, list, table];

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) nodes.push(element("p", { dir: "auto" }, inline(paragraph.join("\n"))));
    paragraph = [];
  };
  for (let at = 0; at < lines.length; ) {
    const block = READERS.reduce((found, read) => found ?? read(lines, at, depth), null);
    if (block || isBlank(lines[at])) endParagraph();
    else paragraph.push(lines[at]);
    if (block) nodes.push(block.node);
    at = block ? block.end : at + 1;
  }
  endParagraph();
  return nodes;
}

function code(lines, at) {
  const [, margin, fence, language] = lines[at].match(FENCE) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ *${fence}+\\s*$`);
  // Models nest fences of one length in a sample of Markdown, where those with a language open.
  const nests = ["markdown", "md"].includes(language);
  let open = 1;
  const end = skip(lines, at + 1, (line) => (open += closing.test(line) ? -1 : nests && Boolean(line.match(FENCE)?.[3])));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, margin.length)).join("\n");
  const node = element("div", { class: "code" }, [
    element("div", {}, [element("span", { class: "quiet" }, [language]), copyButton(() => text)]),
    element("pre", {}, [element("code", {}, [text])]),
  ]);
  return { node, end: end + 1 };
}

function maths(lines, at) {
  const [, opening, first] = lines[at].match(MATHS) ?? [];
  if (!opening) return null;
  const closing = opening === "$$" ? "$$" : "\\]";
  const end = skip(lines, at + 1, (line) => !isBlank(line) && !line.includes(closing));
  if (!lines[end]?.trimEnd().endsWith(closing)) return null;
  const source = [first, ...lines.slice(at + 1, end), lines[end].trimEnd().slice(0, -2)].join("\n");
  return { node: math(source, true), end: end + 1 };
}

function heading(lines, at) {
  if (!isBlank(lines[at]) && UNDERLINE.test(lines[at + 1] ?? "")) return { node: element("h2", {}, inline(lines[at])), end: at + 2 };
  const [, hashes, text] = lines[at].match(HEADING) ?? [];
  if (!hashes) return null;
  return { node: element(`h${Math.min(hashes.length + 1, 6)}`, {}, inline(text.replace(/ #{1,6} ?$/, ""))), end: at + 1 };
}

function rule(lines, at) {
  return RULE.test(lines[at]) ? { node: element("hr"), end: at + 1 } : null;
}

function quote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  if (end === at) return null;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { node: element("blockquote", {}, blocks(inner, depth + 1)), end };
}

function list(lines, at, depth) {
  const first = lines[at].match(ITEM);
  if (!first) return null;
  const numbered = Boolean(first[2]);
  const node = element(numbered ? "ol" : "ul");
  for (let item = first; item && Boolean(item[2]) === numbered; item = lines[at]?.match(ITEM)) {
    const [marker, margin, number] = item;
    const end = skip(lines, at + 1, (line) => isBlank(line) || indent(line) > margin.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, marker.length));
    const [task = "", tick] = lines[at].slice(marker.length).match(TASK) ?? [];
    const content = blocks([lines[at].slice(marker.length + task.length), ...rest], depth + 1);
    if (task) content.unshift(element("input", { type: "checkbox", disabled: "", ...(tick !== " " && { checked: "" }) }));
    node.append(element("li", numbered ? { value: number } : {}, content));
    at = end;
  }
  return { node, end: at };
}

function table(lines, at) {
  if (!lines[at].includes("|") || !TABLE_RULE.test(lines[at + 1] ?? "")) return null;
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const cells = (line) => line.trim().replace(/^\|/, "").match(CELL).filter(Boolean).map((cell) => cell.replace(/(?<!\\)\|$/, "").trim());
  const alignments = cells(lines[at + 1]).map((cell) => cell.endsWith(":") && { class: cell.startsWith(":") ? "center" : "end" });
  const row = (tag, line) => element("tr", {}, cells(line).map((cell, column) => element(tag, alignments[column] || {}, inline(cell))));
  const rows = [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
  return { node: element("div", { class: "table" }, [element("table", {}, rows)]), end };
}

/** The first place from `at` on whose line does not belong. */
function skip(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at])) at += 1;
  return at;
}

const isBlank = (line) => !line.trim();
const indent = (line) => line.match(/^ */)[0].length;
const dedent = (line, width) => line.slice(Math.min(indent(line), width));
