// Markdown within a line: code, links and emphasis. Whatever else is there stays as it is written.

import { element } from "./dom.js";

// Spans have a greatest length, so that unclosed marks cannot make the search quadratic.
const MARKS = new RegExp(
  [
    /\\(?<escaped>[*_`|])/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
    /(?<![\w*])\*\*(?=\*?[^\s*])(?<strong>.{1,999}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{1,999}?)(?<![\s*_])\k<mark>(?![\w*])/,
    /~~(?<del>[^\s~].{0,999}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

export function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(MARKS)) {
    nodes.push(text.slice(end, match.index), marked(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function marked(groups) {
  if (groups.escaped) return groups.escaped;
  if (groups.code) return element("code", {}, [groups.code]);
  if (groups.address) {
    // A picture becomes a link too: to fetch it would tell another host what the model wrote.
    const link = { href: groups.address, title: groups.address, target: "_blank", rel: "noreferrer" };
    return element("a", link, inline(groups.label));
  }
  const tag = ["strong", "em", "del"].find((name) => groups[name]);
  return element(tag, {}, inline(groups[tag]));
}
