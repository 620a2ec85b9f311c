// Zoom and pan state, shared by all SVG viewers of one image.

const MAX_ZOOM = 64;
const MIN_DRAG_PIXELS = 4; // a shorter pointer movement is a click

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function toImagePoint(viewer, { clientX, clientY }) {
  return new DOMPoint(clientX, clientY).matrixTransform(viewer.getScreenCTM().inverse());
}

export class Viewport {
  #viewers;
  #imageSize;
  #onChange;
  #zoom = 1;
  #center;

  constructor(viewers, { onChange, onClick }) {
    const { width, height } = viewers[0].viewBox.baseVal;
    this.#viewers = viewers;
    this.#imageSize = { width, height };
    this.#center = { x: width / 2, y: height / 2 };
    this.#onChange = onChange;
    for (const viewer of viewers) {
      viewer.addEventListener("wheel", (event) => this.#handleWheel(viewer, event), { passive: false });
      viewer.addEventListener("pointerdown", (event) => this.#trackPointer(viewer, event, onClick));
    }
  }

  /** Multiply the zoom by `factor`, keeping the point `anchor` fixed. */
  zoomBy(factor, anchor = this.#center) {
    const zoom = clamp(this.#zoom * factor, 1, MAX_ZOOM);
    const scale = this.#zoom / zoom;
    const { x, y } = this.#center;
    this.#setViewport(zoom, anchor.x + (x - anchor.x) * scale, anchor.y + (y - anchor.y) * scale);
  }

  resetZoom() {
    this.zoomBy(0);
  }

  /** Center the viewport on a box, at the current zoom. */
  centerOn({ x, y, width, height }) {
    this.#setViewport(this.#zoom, x + width / 2, y + height / 2);
  }

  #setViewport(zoom, x, y) {
    const width = this.#imageSize.width / zoom;
    const height = this.#imageSize.height / zoom;
    const left = clamp(x - width / 2, 0, this.#imageSize.width - width);
    const top = clamp(y - height / 2, 0, this.#imageSize.height - height);
    this.#zoom = zoom;
    this.#center = { x: left + width / 2, y: top + height / 2 };
    for (const viewer of this.#viewers) {
      viewer.setAttribute("viewBox", `${left} ${top} ${width} ${height}`);
      viewer.classList.toggle("zoomed", zoom > 1);
    }
    this.#onChange();
  }

  #handleWheel(viewer, event) {
    if (!event.ctrlKey && !event.metaKey) return; // a touchpad pinch also sets ctrlKey
    event.preventDefault();
    this.zoomBy(Math.exp(-clamp(event.deltaY, -40, 40) / 100), toImagePoint(viewer, event));
  }

  #trackPointer(viewer, downEvent, onClick) {
    if (downEvent.button !== 0) return;
    const startPoint = toImagePoint(viewer, downEvent);
    const gesture = new AbortController();
    const addListener = (type, listener) => viewer.addEventListener(type, listener, { signal: gesture.signal });
    let isDrag = false;
    viewer.setPointerCapture(downEvent.pointerId);
    addListener("pointermove", (event) => {
      isDrag ||= Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) > MIN_DRAG_PIXELS;
      if (!isDrag) return;
      const currentPoint = toImagePoint(viewer, event);
      this.#setViewport(this.#zoom, this.#center.x + startPoint.x - currentPoint.x, this.#center.y + startPoint.y - currentPoint.y);
    });
    addListener("pointerup", () => isDrag || onClick(viewer, startPoint));
    addListener("lostpointercapture", () => gesture.abort());
  }
}
