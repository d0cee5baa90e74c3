// Links and zooming only change the URL. Streamlit redraws on popstate, with no page load.
if (!window.tensorkeepNavigation) {
  window.tensorkeepNavigation = true;

  const go = (url) => {
    if (url.pathname !== location.pathname) {
      document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
    }
    history.pushState({}, "", url);
    window.dispatchEvent(new PopStateEvent("popstate"));
  };

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-link]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const { toggle, value } = link.dataset;
    // A tick starts from the address bar, not from its link, so that quick clicks add up.
    const url = new URL(toggle ? location.href : link.href);
    if (toggle) {
      const ticked = url.searchParams.has(toggle, value);
      url.searchParams[ticked ? "delete" : "append"](toggle, value);
      link.setAttribute("aria-checked", !ticked);
    }
    go(url);
  });

  const zoom = (from, to) => {
    const url = new URL(location.href);
    for (const [name, value] of Object.entries({ from, to })) {
      if (value === undefined) url.searchParams.delete(name);
      else url.searchParams.set(name, value);
    }
    go(url);
  };

  const handleOf = (target) =>
    target.matches("canvas") &&
    target.closest('[data-testid="stVerticalBlock"]').querySelector("[data-zoom]");

  document.addEventListener("dblclick", (event) => handleOf(event.target) && zoom());

  document.addEventListener("mousedown", (start) => {
    const handle = start.button === 0 && handleOf(start.target);
    if (!handle) return;
    const [low, high, left, right] = handle.dataset.zoom.split(" ").map(Number);
    const box = start.target.getBoundingClientRect();
    const [first, last] = [box.left + left, box.right - right];
    const ends = (event) =>
      [start.clientX, event.clientX]
        .map((x) => Math.min(Math.max(x, first), last))
        .sort((a, b) => a - b);
    const band = document.body.appendChild(document.createElement("div"));
    band.className = "zoom-band";
    const stretch = (event) => {
      const [a, b] = ends(event);
      band.style.cssText = `left:${a}px;width:${b - a}px;top:${box.top}px;height:${box.height}px`;
    };
    const finish = (event) => {
      document.removeEventListener("mousemove", stretch, true);
      band.remove();
      const [a, b] = ends(event);
      const value = (x) => low + ((x - first) / (last - first)) * (high - low);
      // Dragged to the right edge of a whole chart, the range stays open and follows the run.
      const open = b === last && !new URL(location.href).searchParams.has("to");
      if (b - a > 6) zoom(Math.floor(value(a)), open ? undefined : Math.ceil(value(b)));
    };
    document.addEventListener("mousemove", stretch, true);
    document.addEventListener("mouseup", finish, { once: true, capture: true });
  });
}
