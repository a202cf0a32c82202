/** Where the page shows what went wrong: under the box that needs mending, or above the answers. */

const answers = document.getElementById("answers");
const notice = document.getElementById("error");
let markedBox = null;

export function showMistake(message, box) {
  clearMistake();
  notice.textContent = message;
  notice.hidden = false;
  if (!box) {
    answers.prepend(notice);
    revealAnswers();
    return;
  }
  markedBox = box;
  box.ariaInvalid = "true";
  box.setAttribute("aria-describedby", notice.id);
  box.closest("details")?.setAttribute("open", "");
  box.after(notice);
  box.focus();
  notice.scrollIntoView({ block: "nearest" });
}

export function clearMistake() {
  notice.hidden = true;
  markedBox?.removeAttribute("aria-invalid");
  markedBox?.removeAttribute("aria-describedby");
}

/** On a narrow screen, the answers are below the form. */
export function revealAnswers() {
  const { top } = answers.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) answers.scrollIntoView();
}
