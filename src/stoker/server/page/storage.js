// Values that survive a reload. Where the browser refuses to keep them, the page works on without.

export function stored(area, name) {
  const key = `stoker:${location.pathname}:${name}`; // one origin may proxy several servers
  return {
    read(otherwise) {
      try {
        return JSON.parse(window[area].getItem(key)) ?? otherwise;
      } catch {
        return otherwise;
      }
    },
    write(value) {
      try {
        window[area].removeItem(key); // an old value must not outlive a new one that is too large
        window[area].setItem(key, JSON.stringify(value));
      } catch (error) {
        console.warn(`The ${name} will not survive a reload.`, error);
      }
    },
  };
}
