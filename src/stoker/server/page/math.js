// The TeX that models write, as MathML. A command that is not known here is shown as it is written.

import { element } from "./dom.js";

const TOKEN = /\\[a-zA-Z]+|\\[^]|\d+(?:\.\d+)?|[^]/gu;
const MAX_DEPTH = 40;

const table = (text) => new Map(text.trim().split(/\s+/).map((pair) => [`\\${pair.match(/^[a-zA-Z]+/)}`, pair.replace(/^[a-zA-Z]+/, "")]));
const LETTERS = table(`alphaα betaβ gammaγ deltaδ epsilonϵ varepsilonε zetaζ etaη thetaθ iotaι kappaκ lambdaλ muμ nuν xiξ piπ
  rhoρ sigmaσ tauτ upsilonυ phiϕ varphiφ chiχ psiψ omegaω GammaΓ DeltaΔ ThetaΘ LambdaΛ XiΞ PiΠ SigmaΣ PhiΦ PsiΨ OmegaΩ
  infty∞ partial∂ nabla∇ emptyset∅ ellℓ hbarℏ angle∠ triangle△`);
const OPERATORS = table(`times× cdot⋅ div÷ pm± mp∓ le≤ leq≤ ge≥ geq≥ ne≠ neq≠ approx≈ equiv≡ sim∼ cong≅ propto∝ ll≪ gg≫ to→
  rightarrow→ leftarrow← Rightarrow⇒ Leftarrow⇐ Leftrightarrow⇔ implies⟹ iff⟺ mapsto↦ in∈ notin∉ subset⊂ subseteq⊆ cup∪
  cap∩ setminus∖ forall∀ exists∃ neg¬ land∧ lor∨ wedge∧ vee∨ oplus⊕ otimes⊗ circ∘ perp⊥ parallel∥ mid∣ top⊤ ldots… dots…
  cdots⋯ vdots⋮ ddots⋱ langle⟨ rangle⟩ lfloor⌊ rfloor⌋ lceil⌈ rceil⌉ therefore∴ prime′ sum∑ prod∏ int∫ iint∬ oint∮`);
const ACCENTS = table("hat^ widehat^ bar‾ overline‾ vec→ tilde~ dot˙ ddot¨");
const NAMES = /^\\((arc)?(sin|cos|tan)h?|cot|sec|csc|log|ln|exp|lim|min|max|sup|inf|det|gcd|dim|arg|deg|mod|bmod|Pr)$/;
const UNDER_AND_OVER = /^\\(sum|prod|lim|min|max|sup|inf)$/;
const SPACES = { "\\,": 0.17, "\\:": 0.22, "\\;": 0.28, "\\ ": 0.3, "~": 0.3, "\\!": 0, "\\quad": 1, "\\qquad": 2 };
const FENCES = { pmatrix: "()", bmatrix: "[]", vmatrix: "||", cases: "{" };
const DOUBLE_STRUCK = { C: "ℂ", E: "𝔼", N: "ℕ", P: "ℙ", Q: "ℚ", R: "ℝ", Z: "ℤ" };

export function math(source, isBlock) {
  const tokens = (source.match(TOKEN) ?? []).reverse(); // the next one is the last
  const rows = lines(tokens, null, 0);
  const content = rows.length === 1 && rows[0].length === 1 ? rows[0][0] : grid(rows, "aligned");
  return element("math", { display: isBlock ? "block" : "inline", alttext: source }, [content]);
}

const leaf = (tag, text, attributes = {}) => element(tag, attributes, [text]);
const grid = (rows, kind) =>
  element("mtable", { class: kind }, rows.map((row) => element("mtr", {}, row.map((cell) => element("mtd", {}, [cell])))));

function peek(tokens) {
  while (/^\s$/.test(tokens.at(-1))) tokens.pop();
  return tokens.at(-1);
}

const take = (tokens) => (peek(tokens), tokens.pop());

/** Rows of cells, up to the token `end`, which it takes. */
function lines(tokens, end, depth) {
  const rows = [[element("mrow")]];
  while (peek(tokens) !== undefined && peek(tokens) !== end) {
    if (peek(tokens) === "\\\\") rows.push([(tokens.pop(), element("mrow"))]);
    else if (peek(tokens) === "&") rows.at(-1).push((tokens.pop(), element("mrow")));
    else rows.at(-1).at(-1).append(scripted(tokens, depth + 1));
  }
  tokens.pop();
  return rows;
}

const group = (tokens, end, depth) => element("mrow", {}, lines(tokens, end, depth).flat());

function scripted(tokens, depth) {
  const tags = UNDER_AND_OVER.test(peek(tokens)) ? ["munder", "mover", "munderover"] : ["msub", "msup", "msubsup"];
  const base = "_^".includes(peek(tokens)) ? element("mrow") : atom(tokens, depth);
  const scripts = {};
  while (["_", "^"].includes(peek(tokens)) && !scripts[peek(tokens)]) scripts[tokens.pop()] = argument(tokens, depth);
  const [below, above] = [scripts._, scripts["^"]];
  if (!below && !above) return base;
  return element(tags[below && above ? 2 : below ? 0 : 1], {}, [base, below, above].filter(Boolean));
}

/** Of a number without braces, an argument is the first digit. */
function argument(tokens, depth) {
  if (/^\d./.test(peek(tokens))) tokens.push(...[...tokens.pop()].reverse());
  return atom(tokens, depth + 1);
}

/** What stands in braces, as it is written. */
function text(tokens) {
  if (peek(tokens) !== "{") return tokens.pop() ?? "";
  const parts = [];
  for (let open = (tokens.pop(), 1); tokens.length; ) {
    const token = tokens.pop();
    if (!(open += (token === "{") - (token === "}"))) break;
    parts.push(token.replace(/^\\(?=[^a-zA-Z])/, ""));
  }
  return parts.join("");
}

function atom(tokens, depth) {
  const token = take(tokens) ?? "";
  const next = () => argument(tokens, depth);
  if (depth > MAX_DEPTH) return leaf("mtext", token);
  if (token === "{") return group(tokens, "}", depth);
  if (/^\d/.test(token)) return leaf("mn", token);
  if (/^\p{L}/u.test(token) || LETTERS.has(token)) return leaf("mi", LETTERS.get(token) ?? token);
  if (OPERATORS.has(token)) return leaf("mo", OPERATORS.get(token), { stretchy: false });
  if (ACCENTS.has(token)) return element("mover", { accent: true }, [next(), leaf("mo", ACCENTS.get(token))]);
  if (NAMES.test(token)) return leaf("mo", token.replace(/^\\b?/, ""), { lspace: "0.1em", rspace: "0.17em", movablelimits: true });
  if (Object.hasOwn(SPACES, token)) return element("mspace", { width: `${SPACES[token]}em` });
  if (/^\\[dt]?frac$/.test(token)) return element("mfrac", {}, [next(), next()]);
  if (/^\\(text\w*|mathrm|operatorname)$/.test(token)) return leaf("mtext", text(tokens).replaceAll(" ", "\u00a0"));
  if (/^\\(mathbf|boldsymbol|boxed)$/.test(token)) return element("mrow", { class: token === "\\boxed" ? "boxed" : "bold" }, [next()]);
  if (/^\\(math(cal|it|sf|tt)|[bB]igg?[lr]?)$/.test(token)) return next();
  if (/^\\(displaystyle|limits|hline)$/.test(token)) return element("mrow");
  switch (token) {
    case "\\mathbb":
      return leaf("mi", text(tokens).replace(/[A-Z]/g, (letter) => DOUBLE_STRUCK[letter] ?? letter));
    case "\\binom":
      return fenced("()", element("mfrac", { linethickness: 0 }, [next(), next()]));
    case "\\sqrt": {
      const degree = peek(tokens) === "[" && (tokens.pop(), group(tokens, "]", depth));
      return degree ? element("mroot", {}, [next(), degree]) : element("msqrt", {}, [next()]);
    }
    case "\\left": {
      const fence = () => (peek(tokens) === "." ? (tokens.pop(), "") : next().textContent);
      const [opening, inner] = [fence(), group(tokens, "\\right", depth)];
      return fenced([opening, fence()], inner);
    }
    case "\\begin": {
      const kind = text(tokens).replace("*", "");
      if (kind === "array") text(tokens); // how its columns are aligned
      const rows = lines(tokens, "\\end", depth);
      text(tokens);
      return fenced(Object.hasOwn(FENCES, kind) ? FENCES[kind] : "", grid(rows, kind.startsWith("align") ? "aligned" : ""));
    }
  }
  if (/^\\[a-zA-Z]/.test(token)) return leaf("mtext", token);
  return leaf("mo", { "-": "−", "'": "′", "\\|": "‖" }[token] ?? token.replace(/^\\(?=.)/, ""), { stretchy: false });
}

function fenced([opening, closing], inner) {
  return element("mrow", {}, [opening && leaf("mo", opening), inner, closing && leaf("mo", closing)].filter(Boolean));
}
