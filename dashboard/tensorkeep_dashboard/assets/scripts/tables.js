// Streamlit replaces a table whose content has changed. The new one gets its scroll and focus.
{
  const places = new Map();
  const labelOf = (link) => link.getAttribute("aria-label") ?? link.textContent;
  const tables = () => {
    const counts = {};
    return [...document.querySelectorAll("div.table")].map((table) => {
      const heading = table.querySelector("thead")?.textContent.replace(/[ ↑↓]/g, "");
      counts[heading] = (counts[heading] ?? 0) + 1;
      return [`${location.pathname} ${counts[heading]} ${heading}`, table];
    });
  };

  const remember = ({ target }) => {
    if (!target.closest?.("div.table")) return;
    const [name, table] = tables().find(([, table]) => table.contains(target));
    const focus = table.contains(document.activeElement) && labelOf(document.activeElement);
    places.set(name, { table, top: table.scrollTop, left: table.scrollLeft, focus });
  };
  document.addEventListener("scroll", remember, true);
  document.addEventListener("focusin", remember);

  // Another order, or another page of rows, is read from its top.
  document.addEventListener("click", ({ target }) => {
    const anew = target.closest("thead a, a.pager");
    for (const place of places.values()) {
      if (anew) place.top = 0;
      if (!place.table.contains(target)) place.focus = false;
    }
  });

  new MutationObserver(() => {
    for (const [name, table] of places.size ? tables() : []) {
      const place = places.get(name);
      if (!place || place.table.isConnected) continue;
      const resized = place.table.style.maxHeight !== table.style.maxHeight;
      place.table = table;
      table.scrollTo(place.left, place.top);
      if (place.focus && document.activeElement === document.body) {
        const link = [...table.querySelectorAll("a")].find((each) => labelOf(each) === place.focus);
        link?.focus({ preventScroll: !resized });
      }
    }
  }).observe(document.body, { subtree: true, childList: true });
}
