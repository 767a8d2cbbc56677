// Making and finding elements. Text only ever enters the page as text nodes.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node|string)[]} children
 */
export function make(tag, className, ...children) {
    const element = document.createElement(tag);
    if (className) element.className = className;
    element.append(...children);
    return element;
}

/**
 * @param {string} label
 * @param {() => void} act
 */
export function quietButton(label, act) {
    const button = make('button', 'quiet', label);
    button.onclick = act;
    return button;
}

/**
 * The clipboard's own API is missing on a page that comes from another machine without TLS.
 * @param {() => string} text
 */
export function copyButton(text) {
    const button = quietButton('Copy', () => {
        document.addEventListener('copy', event => {
            event.clipboardData?.setData('text/plain', text());
            event.preventDefault();
        }, {once: true});
        document.execCommand('copy');
        button.textContent = 'Copied';
        setTimeout(() => button.textContent = 'Copy', 1500);
    });
    return button;
}

/** @param {string} id */
export function byId(id) {
    return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id */
export function field(id) {
    return /** @type {HTMLInputElement} */ (byId(id));
}
