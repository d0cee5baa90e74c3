// What outlasts a page: the choice of light or dark, and the sign-in.
{
  // Streamlit stores the theme under the path at which the page was loaded. All views share it.
  const store = Storage.prototype.setItem;
  Storage.prototype.setItem = function (key, value) {
    store.call(this, key, value);
    const version = key.match(/^stActiveTheme-.*(-v\d+)$/)?.[1];
    for (const view of version ? tensorkeep.views : []) {
      const path = new URL(`./${view}`, location.href).pathname;
      store.call(this, `stActiveTheme-${path}${version}`, value);
    }
  };

  // Streamlit would show the refusal as text. Loaded again, this address is the sign-in form.
  const send = window.fetch;
  window.fetch = async (...request) => {
    const response = await send(...request);
    if (response.status === 401) location.reload();
    return response;
  };
}
