// The chart of step times. A step that is chosen in it shows in the flame graph and the critical path.

function chooseStep(step) {
  view.step = step;
  // A step is as likely to be long for a wait as for work.
  if (step && !view.hasChosenMetric && view.metric === 'cpu' && DATA.graphs.wall) view.metric = 'wall';
  for (const bar of all('#chart button')) bar.ariaPressed = bar.step === step;
  if (byId('flame')) drawFlame();
  if (byId('path')) drawPath(step);
  if (step && byId('panes')?.getBoundingClientRect().bottom > innerHeight) byId('steps').scrollIntoView();
}

function stepBar(step, topNs) {
  const kernels = step.kernelNs ? `, kernels ${duration(step.kernelNs)}` : '';
  const title = `Step ${step.number}: ${duration(step.ns)}${kernels}${step.isPartial ? ', partial' : ''}`;
  const column = (className, ns) => element('span', { className, style: `height: ${(100 * ns) / topNs}%` });
  const bar = element('button', { title, ariaLabel: title, ariaPressed: false, tabIndex: -1, step },
    column(step.isPartial ? 'unknown' : 'step', step.ns), column('gpu', step.kernelNs));
  bar.addEventListener('click', () => chooseStep(view.step === step ? null : step));
  bar.addEventListener('focus', () => {
    for (const other of bar.parentNode.children) other.tabIndex = other === bar ? 0 : -1;
  });
  bar.addEventListener('keydown', ({ key }) => ({ ArrowLeft: bar.previousSibling, ArrowRight: bar.nextSibling })[key]?.focus());
  return bar;
}

function drawChart() {
  const { bars, count } = DATA.steps;
  const topNs = Math.max(1, ...bars.map((step) => Math.max(step.ns, step.kernelNs)));
  const buttons = bars.map((step) => stepBar(step, topNs));
  const slowest = buttons.reduce((a, b) => (b.step.ns > a.step.ns ? b : a));
  slowest.tabIndex = 0;
  for (const [at, bar] of buttons.entries()) {
    if (at % Math.ceil(bars.length / 6) === 0) bar.append(element('small', {}, bar.step.number));
  }
  byId('chart').append(
    element('div', { className: 'scale' }, ...[topNs, topNs / 2, 0].map((ns) => element('span', {}, duration(ns)))),
    element('div', { className: 'columns' }, ...buttons));
  const hints = [
    bars.length > 1 ? 'Click a step to see its flame graph beside that of a usual one.' : 'Click the step to see its flame graph.',
    count > bars.length && `Each bar is the slowest of ${Math.ceil(count / bars.length)} steps.`,
    byId('ranks') && 'A step has the time of its slowest rank.',
    bars.some((step) => step.kernelNs) && 'The inner bar is its kernels, summed.',
    bars.some((step) => step.isPartial) && 'A hatched step is partial.',
  ];
  byId('chart-hint').append(hints.filter(Boolean).join(' '), ' ');
  if (bars.length > 1) {
    byId('chart-hint').append(element('button', { onclick: () => chooseStep(slowest.step) }, `Show the slowest, step ${slowest.step.number}`));
  }
}
