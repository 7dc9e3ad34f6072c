// The server's errors, reworded. It advises programs and operators, who have other remedies.

const SHORTEN = "shorten your message, remove its pictures, or start a new chat.";

/** `error` is that of a reply's body, if it has one. In a stream it has the status as its code. */
export function complaint(status, error) {
  const { message = "", param } = error ?? {};
  const [, context] = message.match(/maximum context length is (\d+) tokens/) ?? [];
  if (context) {
    const limit = `This model's context holds ${context} tokens`;
    return param === "max_tokens"
      ? `${limit}: lower Max tokens in the settings, or leave it empty.`
      : `${limit}, and this chat leaves no room for a reply: ${SHORTEN}`;
  }
  if (status === 413) return `This chat is too large for the server: ${SHORTEN}`;
  if (status === 404 && param === "model") return "The server no longer has this model: choose another.";
  if (/'image_url', which this model does not take/.test(message)) return "This model takes no pictures: remove them, or choose another model.";
  if (/^The server is full/.test(message)) return "The server is busy. Send again in a moment.";
  if (/shut(ting)? down/.test(message)) return "The server has been shut down. Send again once it is back.";
  if (/^Cannot load /.test(message)) return `This model could not be loaded: choose another, or tell whoever runs the server. (${message})`;

  const label = param && document.forms.settings.elements[param]?.labels?.[0].firstChild.textContent.trim();
  if (label) return `In the settings, ${message.replace(param, label)}`;
  const [, picture] = message.match(/^messages\[\d+\]\.content\[\d+\]\S*:? (.*)/) ?? [];
  if (picture) return `A picture in this chat ${picture}`;
  if (!message) return `The server did not answer properly (status ${status}). Send again in a moment.`;
  return status >= 500 ? `The server has failed, and your message is not at fault. (${message})` : message;
}
