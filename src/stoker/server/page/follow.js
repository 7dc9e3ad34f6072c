// Keeps the end of the conversation in view, until the reader scrolls away from it.

import { byId } from "./dom.js";

const NEAR_PIXELS = 24;

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

function look() {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PIXELS;
  following = isAtEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
}

scroller.addEventListener("scroll", look);
new ResizeObserver(() => following && scrollToEnd()).observe(scroller);

/** Makes a change to the size of the conversation, or of what surrounds it. */
export function whileFollowing(change) {
  look(); // a scroll's event comes a frame late
  change();
  if (following) scrollToEnd();
}

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}
