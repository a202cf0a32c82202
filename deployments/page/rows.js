import { element } from "./element.js";

/** A fieldset's rows of boxes, which the user adds and removes. Each removal can be undone. */
export class RowList {
  #list;
  #add;
  #undo;
  #makeBoxes;
  #removals = [];

  /** `makeBoxes` gets a row's value, or nothing for a blank row. */
  constructor(fieldset, makeBoxes) {
    this.#list = fieldset.querySelector(".rows");
    this.#add = fieldset.querySelector(".add");
    this.#undo = fieldset.querySelector(".undo");
    this.#makeBoxes = makeBoxes;
    this.#add.onclick = () => this.add()[0].focus();
    this.#undo.onclick = () => this.#restore();
  }

  /** Each row's boxes. */
  get rows() {
    return [...this.#list.children].map((row) => [...row.querySelectorAll("textarea")]);
  }

  show(values) {
    this.#list.replaceChildren();
    this.#removals = [];
    this.#undo.hidden = true;
    for (const value of values) this.add(value);
  }

  /** Gives the new row's boxes. */
  add(value) {
    const boxes = this.#makeBoxes(value);
    const remove = Object.assign(element("button", "", "×"), { type: "button", ariaLabel: "Remove" });
    const row = this.#list.appendChild(element("div", "row", element("div", "", ...boxes), remove));
    remove.onclick = () => this.#remove(row);
    return boxes;
  }

  #remove(row) {
    this.#removals.push({ row, next: row.nextSibling });
    row.remove();
    this.#announce();
    this.#add.focus({ preventScroll: true });
  }

  /** The latest goes back first, so the row that followed it is always there. */
  #restore() {
    const { row, next } = this.#removals.pop();
    this.#list.insertBefore(row, next);
    this.#announce();
    row.querySelector("textarea").focus();
  }

  #announce() {
    this.#undo.hidden = !this.#removals.length;
    this.#list.dispatchEvent(new Event("input", { bubbles: true }));
  }
}
