// The blocks of a light Markdown, as DOM nodes. The text may end anywhere, as it is still streaming.

import { copyButton, element } from "./dom.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(\S*)/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ *([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
const MAX_DEPTH = 12; // a model that repeats "> " for ever must not exhaust the stack

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

// A reader is given the lines and a place in them. If its kind of block starts there, it returns
// the node and the place after it.
const READERS = [code, heading, rule, quote, list, table];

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
  const end = skip(lines, at + 1, (line) => !closing.test(line));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, margin.length)).join("\n");
  const node = element("div", { class: "code" }, [
    element("div", {}, [element("span", { class: "quiet" }, [language]), copyButton(() => text)]),
    element("pre", {}, [element("code", {}, [text])]),
  ]);
  return { node, end: end + 1 };
}

function heading(lines, at) {
  const [, hashes, text] = lines[at].match(HEADING) ?? [];
  if (!hashes) return null;
  return { node: element(`h${Math.min(hashes.length + 1, 6)}`, {}, inline(text)), end: at + 1 };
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
    const content = blocks([lines[at].slice(marker.length), ...rest], depth + 1);
    node.append(element("li", numbered ? { value: number } : {}, content));
    at = end;
  }
  return { node, end: at };
}

function table(lines, at) {
  if (!lines[at].includes("|") || !TABLE_RULE.test(lines[at + 1] ?? "")) return null;
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
  };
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
