// Links only change the URL. Streamlit redraws on popstate, with no page load.
{
  // Streamlit adds to the history whenever the server writes the URL, also to fill in a default.
  // Back would stop at those entries, so each thing that the user does adds only one.
  const push = history.pushState.bind(history);
  let acted = false;
  for (const type of ["pointerup", "click", "keydown", "input"]) {
    document.addEventListener(type, () => (acted = true), true);
  }
  history.pushState = (...entry) => {
    if (acted) push(...entry);
    else history.replaceState(...entry);
    acted = false;
  };

  tensorkeep.go = (url) => {
    if (url.pathname !== location.pathname) {
      document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
    }
    if (url.href !== location.href) push({}, "", url);
    acted = false;
    window.dispatchEvent(new PopStateEvent("popstate"));
  };

  // A widget's change reaches the URL by way of the server. A link waits a moment for it.
  let before = null;
  for (const type of ["click", "input"]) {
    const note = ({ target }) => {
      const widget = target.closest('[class*="st-key-url-"], [role="option"]');
      const typing = type === "click" && target.matches("input");
      if (widget && !typing) before = location.href;
    };
    document.addEventListener(type, note, true);
  }
  const answered = async () => {
    for (let tries = 50; tries && before === location.href; tries--) {
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
    before = null;
  };

  // Ticks and changes start from the address bar, not from their link, so that they add up.
  const destination = (link) => {
    const { toggle, value, link: changed } = link.dataset;
    if (!toggle && !changed) return new URL(link.href);
    const url = new URL(location.href);
    if (toggle) {
      const ticked = url.searchParams.has(toggle, value);
      url.searchParams[ticked ? "delete" : "append"](toggle, value);
      link.setAttribute("aria-checked", !ticked);
      return url;
    }
    const wanted = new URL(link.href).searchParams;
    for (const name of JSON.parse(changed)) {
      url.searchParams.delete(name);
      for (const each of wanted.getAll(name)) url.searchParams.append(name, each);
    }
    return url;
  };

  document.addEventListener("click", async (event) => {
    const link = event.target.closest("a[data-link]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    await answered();
    tensorkeep.go(destination(link));
  });

  document.addEventListener("keydown", (event) => {
    if (event.key !== " " || !event.target.matches('a[role="checkbox"]')) return;
    event.preventDefault();
    if (!event.repeat) event.target.click();
  });
}
