// Sets the page up.

if (byId('steps')) drawChart();
if (byId('flame')) {
  setUpFlame();
  byId('whole').addEventListener('click', () => chooseStep(null));
}
if (byId('path')) {
  drawPath(null);
  addEventListener('resize', () => drawLanes(pathOf(view.step)));
}

// A finding leads to its place in the flame graph, if it has one.
for (const button of all('[data-find]')) {
  const metric = metricWith(button.dataset.find);
  button.hidden = !metric;
  button.addEventListener('click', () => {
    Object.assign(view, { metric, zoom: [] });
    byId('search').value = button.dataset.find;
    chooseStep(null);
    search();
    byId('flame').scrollIntoView();
    widestMatch()?.box.focus({ preventScroll: true });
  });
}

// The long names of each table are cut so that they still differ.
for (const table of all('table')) {
  const names = all('details.name', table).map(({ children: [summary, whole] }) =>
    ({ summary, short: summary.textContent, whole: whole.textContent }));
  tellApart(names);
  for (const name of names) name.summary.textContent = fit(name, SHOWN_WIDTH);
}

// Tables: a click on a heading sorts by it, and another turns the order round.
for (const heading of all('.sortable th')) {
  heading.addEventListener('click', () => {
    const isNumber = heading.classList.contains('number');
    const descending = heading.ariaSort ? heading.ariaSort === 'ascending' : isNumber;
    for (const other of heading.parentNode.children) other.ariaSort = null;
    heading.ariaSort = descending ? 'descending' : 'ascending';
    const compare = (...rows) => {
      const [a, b] = rows.map((row) => row.cells[heading.cellIndex]);
      if (!isNumber) return a.textContent.localeCompare(b.textContent);
      return (a.dataset.amount ?? -1) - (b.dataset.amount ?? -1);
    };
    const body = heading.closest('table').tBodies[0];
    body.append(...[...body.rows].sort((a, b) => (descending ? compare(b, a) : compare(a, b))));
  });
}

// Perfetto's UI takes a trace from the page that opened it, once it answers a ping.
for (const button of all('[data-viewer]')) {
  button.addEventListener('click', async () => {
    const status = document.getElementById('status');
    const { origin } = new URL(button.dataset.viewer);
    const viewer = window.open(button.dataset.viewer);
    status.value = viewer ? `Waiting for ${origin}` : 'Allow this page to open a window.';
    if (!viewer) return;
    const pings = setInterval(() => viewer.postMessage('PING', origin), 100);
    await new Promise((resolve) => {
      addEventListener('message', ({ source, data }) => source === viewer && data === 'PONG' && resolve());
    });
    clearInterval(pings);
    try {
      const buffer = await (await fetch(button.dataset.trace)).arrayBuffer();
      const perfetto = { buffer, title: document.title, fileName: button.dataset.trace };
      viewer.postMessage({ perfetto }, origin);
      status.value = '';
    } catch {
      status.value = 'The trace could not be fetched. Is profctl open still running?';
    }
  });
}
