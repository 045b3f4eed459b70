// The critical path of a step: a row for each thread or stream that it passes through.

const MAX_LANES = 12;

const holderOf = ([lane, name, doing, amount]) => ({ lane: LABELS[lane], name: LABELS[name], doing: LABELS[doing].whole, amount });

const pathOf = (step) => DATA.paths.find((one) => one.step === step?.number) ?? DATA.paths[0];

function pathTitle(path, wanted) {
  if (path.step === null) return `${path.isCut ? 'A part of the' : 'The'} recording, ${duration(path.ns)} long.`;
  const which = `${path.isCut ? 'The start of step' : 'Step'} ${path.step}, ${duration(path.ns)} long`;
  if (wanted?.number === path.step) return `${which}.`;
  if (wanted) return `Step ${wanted.number} is not among the steps that were replayed. This is a usual one. ${which}.`;
  return DATA.paths.length > 1 ? `${which}, is a usual one. Click a step in the chart to see its own path.` : `${which}.`;
}

function drawLanes(path) {
  const stretches = path.stretches.map(holderOf);
  const slots = stretches.reduce((sum, one) => sum + one.amount, 0);
  const lanes = path.lanes.map(([lane, ns]) => ({ label: LABELS[lane], ns, bar: element('div', { className: 'bar lane' }) }));
  const drawn = lanes.filter((lane) => stretches.some((one) => one.lane === lane.label));
  const rows = drawn.slice(0, MAX_LANES).sort((a, b) => a.label.whole.localeCompare(b.label.whole, 'en', { numeric: true }));
  if (drawn.length > MAX_LANES) {
    const ns = path.ns - rows.reduce((sum, row) => sum + row.ns, 0);
    rows.push({ label: { whole: 'others' }, ns, bar: drawn[MAX_LANES].bar });
  }
  byId('lanes').className = 'rows';
  byId('lanes').replaceChildren(...rows.map(({ label, ns, bar }) => element('div', { className: 'row' },
    element('div', {}, label.whole), bar, element('div', {}, `${duration(ns)} (${percent(ns, path.ns)})`))));
  const [width, character] = [rows[0].bar.clientWidth, characterWidth(rows[0].bar)];
  let start = 0;
  for (const { lane, name, doing, amount } of stretches) {
    const [left, share] = [start / slots, amount / slots];
    const { bar } = rows.find((row) => row.label === lane) ?? rows.at(-1);
    bar.append(element('span', {
      className: name.kind,
      style: `left: ${100 * left}%; width: ${100 * share}%`,
      title: `${duration(left * path.ns)} to ${duration((left + share) * path.ns)}, mostly: ${name.text || lane.whole} ${doing}`,
    }, fit(name, Math.floor((share * width - 5) / character))));
    start += amount;
  }
}

function drawPath(wanted) {
  const path = pathOf(wanted);
  byId('path-title').textContent = pathTitle(path, wanted);
  drawLanes(path);
  const holders = path.holders.map(holderOf).filter((one) => one.amount >= path.ns / 200);
  const row = (ns, ...what) => element('div', { className: 'holder' },
    element('b', {}, duration(ns)), element('span', {}, percent(ns, path.ns)), element('div', {}, ...what));
  const restNs = path.ns - holders.reduce((sum, one) => sum + one.amount, 0);
  byId('holders').replaceChildren(
    ...holders.map(({ lane, name, doing, amount }) => row(amount,
      element('i', { className: name.kind }), `${lane.whole} ${doing}`,
      ...(name.whole ? [': ', element('code', {}, nameElement(name))] : []))),
    ...(restNs >= path.ns / 200 ? [row(restNs, 'smaller parts')] : []));
  trimLegend(byId('path'), byId('lanes'));
}
