// An answer's Markdown. The server parses it, as it does for the terminal, and this makes elements of that.
import {request} from './api.js';
import {copyButton, make} from './dom.js';

/** @typedef {string|null|[keyof HTMLElementTagNameMap, string]} MarkdownEvent */

const kRedrawMilliseconds = 80, kDeepest = 32;

/**
 * @param {HTMLElement} parent
 * @param {keyof HTMLElementTagNameMap} tag
 * @param {string} value
 */
function addElement(parent, tag, value) {
    const element = make(tag, '');
    if (element instanceof HTMLOListElement) element.start = Number(value);
    if (element instanceof HTMLAnchorElement && /^(https?|mailto):/i.test(value))
        Object.assign(element, {href: value, title: value, target: '_blank', rel: 'noreferrer'});
    if (tag !== 'pre') return parent.appendChild(element);
    const caption =
        make('div', '', make('span', 'small', value), copyButton(() => element.textContent ?? ''));
    parent.append(make('div', 'code', caption, element));
    return element;
}

/** @param {MarkdownEvent[]} events */
function blocksOf(events) {
    /** @type {HTMLElement[]} */
    const open = [make('div', '')];
    for (const event of events) {
        const parent = open[open.length - 1];
        if (event === null)
            open.pop();
        else if (typeof event === 'string')
            parent.append(event);
        else
            open.push(open.length < kDeepest ? addElement(parent, ...event) : parent);
    }
    return [...open[0].childNodes];
}

/**
 * Without the server, it is shown as it is.
 * @param {string} text
 */
async function parse(text) {
    try {
        return blocksOf(await (await request('page/markdown', {text})).json());
    } catch {
        return [make('p', '', text)];
    }
}

/**
 * Returns a function that shows a text in `view`. Blocks that have not changed stay, and so does a selection
 * within them.
 * @param {HTMLElement} view
 */
export function markdownView(view) {
    let wanted = '', shown = '', isBusy = false;
    return async (/** @type {string} */ text) => {
        wanted = text;
        if (isBusy) return;
        isBusy = true;
        while (shown !== wanted) {
            shown = wanted;
            const blocks = await parse(shown), old = [...view.childNodes];
            const changed = blocks.findIndex((block, i) => !block.isEqualNode(old[i] ?? null));
            const kept = changed < 0 ? blocks.length : changed;
            for (const block of old.slice(kept)) block.remove();
            view.append(...blocks.slice(kept));
            await new Promise(resume => setTimeout(resume, kRedrawMilliseconds));
        }
        isBusy = false;
    };
}
