// Draws each visible chart at the page's width, without scaling its text. It draws again when the
// width changes, and for printing.
{
  const NARROW_WIDTH = 640, PRINT_WIDTH = 700, MIN_PLOT_WIDTH = 170;
  const main = document.querySelector("main"), states = new WeakMap();

  async function drawFigure(figure, width) {
    const state = states.get(figure) ?? {};
    if (state.width === width || figure.closest("details:not([open])")) return;
    states.set(figure, Object.assign(state, {width}));
    const spec = JSON.parse(figure.querySelector("script").textContent), panel = spec.spec ?? spec;
    const config = spec.config = {...spec.config, axis: {labelFontSize: 11}};
    if (width < NARROW_WIDTH) {
      config.legend = {orient: "bottom", direction: "vertical"};
      // The tables repeat what these annotations say.
      panel.layer = panel.layer.filter(({mark}) => mark.style !== "annotation");
    }
    if (spec.facet) spec.columns = Math.max(1, Math.min(spec.columns, Math.floor(width / 310)));
    // The space that axes and legends take is known only after drawing.
    for (let attempt = 0; attempt < 4; attempt++) {
      state.result?.finalize();
      const options = {renderer: "svg", actions: false};
      state.result = await vegaEmbed(figure.querySelector("div"), structuredClone(spec), options);
      const excess = figure.querySelector("svg").viewBox.baseVal.width - width;
      if (excess <= 0) return;
      const fittedWidth = Math.floor(panel.width - excess / (spec.columns ?? 1));
      if (spec.columns > 1 && fittedWidth < 240) {
        spec.columns--;
      } else if (spec.usermeta?.labelled && fittedWidth < MIN_PLOT_WIDTH && !config.axisY) {
        // Long labels move above their intervals.
        config.axisY = {labelAlign: "left", labelPadding: -2, labelOffset: -14};
        config.scale = {bandWithNestedOffsetPaddingInner: 0.65, bandWithNestedOffsetPaddingOuter: 0.5};
        spec.height *= 2.1;
      } else {
        panel.width = Math.max(MIN_PLOT_WIDTH, fittedWidth);
      }
    }
  }

  // Drawing awaits only microtasks, so it ends before the browser lays out the printed page.
  let queue = Promise.resolve(), isPrinting = false, resizeTimer, collapsed = [];
  const drawAll = () => {
    const width = isPrinting ? PRINT_WIDTH : main.clientWidth;
    for (const figure of main.querySelectorAll("figure")) {
      queue = queue.then(() => drawFigure(figure, width)).catch(console.error);
    }
  };
  addEventListener("resize", () => {
    clearTimeout(resizeTimer);
    resizeTimer = setTimeout(drawAll, 100);
  });
  main.addEventListener("toggle", drawAll, true);
  addEventListener("beforeprint", () => {
    isPrinting = true;
    collapsed = [...main.querySelectorAll("details:not([open])")];
    for (const details of collapsed) details.open = true;
    drawAll();
  });
  addEventListener("afterprint", () => {
    isPrinting = false;
    for (const details of collapsed) details.open = false;
    drawAll();
  });
  drawAll();
}
