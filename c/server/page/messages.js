// How a message is shown.
import {copyButton, make, quietButton} from './dom.js';
import {markdownView} from './markdown.js';

/** @typedef {import('./storage.js').Message} Message */

/**
 * Enter sends, unless Shift is held, it ends a composition, or the keyboard is a phone's.
 * @param {KeyboardEvent} event
 */
export function isSendKey(event) {
    return event.key === 'Enter' && !event.shiftKey && !event.isComposing &&
        !matchMedia('(pointer: coarse)').matches;
}

/**
 * @param {Message} message
 * @param {(text: string) => void} resend
 */
export function questionView(message, resend) {
    const view = make('article', 'user'), edit = quietButton('Edit', startEditing);
    const show = () => view.replaceChildren(make('div', 'text', message.content), make('footer', '', edit));
    function startEditing() {
        const editor =
            Object.assign(make('textarea', '', message.content), {rows: 4, ariaLabel: 'Edited message'});
        const send = () => editor.value.trim() && resend(editor.value);
        const cancel = () => {
            show();
            edit.focus();
        };
        editor.onkeydown = event => {
            if (event.key === 'Escape') cancel();
            if (!isSendKey(event)) return;
            event.preventDefault();
            send();
        };
        view.replaceChildren(
            editor, make('footer', '', quietButton('Cancel', cancel), quietButton('Send', send)));
        editor.focus();
    }
    show();
    return view;
}

/**
 * `update` shows what the message has become.
 * @param {Message} message
 * @param {() => void} retry
 */
export function answerView(message, retry) {
    const summary = make('summary', ''), reasoning = make('div', 'text'), note = make('span', 'small');
    const folded = make('details', '', summary, reasoning), content = make('div', 'markdown');
    const footer = make('footer', '', copyButton(() => message.content), quietButton('Retry', retry), note);
    const showContent = markdownView(content);
    function update() {
        const thought = message.reasoning_content ?? '', isDone = message.note !== undefined;
        folded.hidden = !thought;
        summary.textContent = isDone || message.content ? 'Reasoning' : 'Reasoning…';
        reasoning.append(thought.slice(reasoning.textContent?.length));
        footer.hidden = !isDone;
        note.textContent = message.note ?? '';
        showContent(message.content);
    }
    update();
    return {view: make('article', 'assistant', folded, content, footer), update};
}
