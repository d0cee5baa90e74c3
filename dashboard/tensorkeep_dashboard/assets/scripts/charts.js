// A drag across a chart zooms in, by way of the URL, and a redrawn chart keeps its tooltip.
{
  const zoom = (from, to) => {
    const url = new URL(location.href);
    for (const [name, value] of Object.entries({ from, to })) {
      if (value === undefined) url.searchParams.delete(name);
      else url.searchParams.set(name, value);
    }
    tensorkeep.go(url);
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

  // A chart forgets the pointer when it gets new points, and its label is set again each time.
  let pointer;
  document.addEventListener("mousemove", (event) => (pointer = event), true);
  new MutationObserver((changes) => {
    const canvas = document.querySelector(".stEChartsChart:hover canvas");
    if (pointer && changes.some((change) => change.target.contains(canvas))) {
      canvas.dispatchEvent(new MouseEvent("mousemove", pointer));
    }
  }).observe(document.body, { subtree: true, attributeFilter: ["aria-label"] });
}
