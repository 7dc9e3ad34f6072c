// Markdown within a line: code, maths, links and emphasis. Whatever else is there stays as it is written.

import { element } from "./dom.js";
import { math } from "./math.js";

// Spans have a greatest length, so that unclosed marks cannot make the search quadratic.
const MARKS = new RegExp(
  [
    /\\\((?<tex>.{1,999}?)\\\)|\\\[(?<displayTex>.{1,999}?)\\\]|\$\$(?<displayDollars>.{1,999}?)\$\$/,
    // Not prices, as in "$5 and $10", and not a shell's "$a/$b".
    /(?<![\w$])\$(?<dollars>(?![\s$])[^$`\n]{1,999}?(?<![\s\\])| (?=[^$\n]{0,999}[\\^_=])[^$`\n]{1,999} | [a-zA-Z] )\$(?![\w{])/,
    /\\(?<escaped>[*_`|$#~<>!.+-])/,
    /(?<br><br ?\/?>)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[!#-&+-;=?-Z_a-z~]|\([\w%-]{0,99}\)){1,2000}(?<![.,;:!?_~]))/,
    /(?<!`)(?<ticks>`{1,3})(?<code>[^`].{0,999}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"\n]{0,300}")?\)/,
    /(?<![\w*])\*\*(?=\*?[^\s*])(?<strong>.{1,999}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{1,999}?)(?<![\s*_])\k<mark>(?![\w*])/,
    /~~(?<del>[^\s~].{0,999}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

/** Within a link, no other may begin. */
export function inline(text, isInLink = false) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(MARKS)) {
    nodes.push(text.slice(end, match.index), marked(match, isInLink));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function marked({ 0: whole, groups }, isInLink) {
  if (groups.escaped) return groups.escaped;
  if (groups.br) return element("br");
  if (groups.code) return element("code", {}, [groups.code]);
  if (groups.tex ?? groups.dollars) return math(groups.tex ?? groups.dollars, false);
  if (groups.displayTex ?? groups.displayDollars) return math(groups.displayTex ?? groups.displayDollars, true);
  const address = groups.address ?? groups.bracketed ?? groups.bare;
  if (address) {
    // A picture becomes a link too: to fetch it would tell another host what the model wrote.
    const link = { href: address, title: address, target: "_blank", rel: "noreferrer" };
    return isInLink ? whole : element("a", link, groups.label ? inline(groups.label, true) : [address]);
  }
  const tag = ["strong", "em", "del"].find((name) => groups[name]);
  return element(tag, {}, inline(groups[tag], isInLink));
}
