// The chat: its conversations, its turns and its settings.
import {Refusal, request, streamChat} from './api.js';
import {byId, field, make, quietButton} from './dom.js';
import {watchEngine} from './engine.js';
import {answerView, isSendKey, questionView} from './messages.js';
import * as storage from './storage.js';

/** @typedef {import('./storage.js').Message} Message */
/** @typedef {import('./storage.js').Conversation} Conversation */

const kTitleLength = 80, kSaveMilliseconds = 2000;

const log = byId('messages'), draft = field('draft');
const settings = /** @type {HTMLDialogElement} */ (byId('settings'));
let conversation = storage.loadConversation(location.hash.slice(1)) ?? storage.newConversation();
let isConnected = false;
/** @type {?AbortController} */
let answering = null;

/** @param {unknown} error */
function report(error) {
    byId('problem').textContent = error instanceof Error ? error.message : '';
    if (!(error instanceof Refusal) || error.status !== 401) return;
    isConnected = byId('key-note').hidden = false;
    if (!settings.open) settings.showModal();
}

/** @param {string} view which part a narrow window shows */
function showView(view) {
    document.body.dataset.view = view;
    for (const other of ['conversations', 'engine'])
        byId(`show-${other}`).ariaPressed = String(other === view);
}

// ---- Conversations

/** @param {Conversation} chosen */
function open(chosen) {
    answering?.abort();
    conversation = chosen;
    report(null);
    showConversations();
    showMessages();
    showView('chat');
    draft.focus();
}

function showConversations() {
    history.replaceState(null, '', conversation.saved ? `#${conversation.id}` : location.pathname);
    byId('conversations').replaceChildren(...storage.savedConversations().map(saved => {
        const title = saved.messages[0].content.slice(0, kTitleLength);
        const link = quietButton(title, () => open(storage.loadConversation(saved.id) ?? saved));
        if (saved.id === conversation.id) link.ariaCurrent = 'true';
        const remove = quietButton('×', () => {
            if (!confirm(`Delete "${title}"?`)) return;
            conversation.messages = saved.id === conversation.id ? [] : conversation.messages;
            storage.deleteConversation(saved.id);
            saved.id === conversation.id ? open(storage.newConversation()) : showConversations();
        });
        return make('li', '', link, Object.assign(remove, {ariaLabel: `Delete ${title}`}));
    }));
}

/** @param {Conversation} changed */
function save(changed) {
    try {
        if (changed.messages.length > 0) storage.saveConversation(changed);
    } catch {
        report(new Error('The browser has no room to keep this conversation; delete an older one.'));
    }
}

// ---- Turns

/**
 * Returns the function that updates the last answer.
 * @param {Message[]} messages
 */
function showMessages(messages = conversation.messages) {
    let updateLast = () => {};
    log.replaceChildren(...messages.map((message, i) => {
        if (message.role === 'user') return questionView(message, text => askAgain(i, text));
        const {view, update} = answerView(message, () => askAgain(i - 1, messages[i - 1].content));
        updateLast = update;
        return view;
    }));
    log.scrollTop = log.scrollHeight;
    return updateLast;
}

/**
 * Changing an earlier turn starts a new conversation, so that the later ones are not lost.
 * @param {number} index
 * @param {string} text
 */
function askAgain(index, text) {
    if (answering) return;
    if (index + 2 < conversation.messages.length)
        conversation = {...storage.newConversation(), messages: conversation.messages};
    ask(index, text);
}

/** @param {Message[]} messages */
function requestBody(messages) {
    const system = storage.setting('system');
    const turns = messages.map(({role, content, reasoning_content}) => ({role, content, reasoning_content}));
    return {
        messages: system ? [{role: 'system', content: system}, ...turns] : turns,
        reasoning_effort: storage.setting('effort') || undefined
    };
}

/**
 * Fills in the answer, and returns the note on how it ended.
 * @param {Message[]} messages
 * @param {Message} answer
 * @param {AbortSignal} signal
 * @param {() => void} onText
 */
async function receive(messages, answer, signal, onText) {
    let start = 0, note = '';
    for await (const {choices: [choice], usage} of streamChat(requestBody(messages), signal)) {
        if (choice?.finish_reason === 'length') note = ', cut at the limit';
        if (usage) {
            const tokens = usage.completion_tokens, seconds = (performance.now() - start) / 1000;
            note = `${tokens} tokens${
                start && tokens > 1 ? ` at ${((tokens - 1) / seconds).toFixed(1)} tok/s` : ''}${note}`;
        }
        if (!choice?.delta.content && !choice?.delta.reasoning_content) continue;
        start ||= performance.now();
        answer.content += choice.delta.content ?? '';
        answer.reasoning_content += choice.delta.reasoning_content ?? '';
        onText();
    }
    return note;
}

/**
 * Sends `text` after the first `kept` messages. The later ones are replaced only once an answer arrives. If
 * none does, they stay, and the text goes back into the message field.
 * @param {number} kept
 * @param {string} text
 */
async function ask(kept, text) {
    const asked = conversation, controller = new AbortController();
    /** @type {Message[]} */
    const messages = [...asked.messages.slice(0, kept), {role: 'user', content: text}];
    /** @type {Message} */
    const answer = {role: 'assistant', content: '', reasoning_content: ''};
    const update = showMessages([...messages, answer]);
    let keptAt = 0;
    /** @param {string} note */
    const keep = note => {
        if (keptAt && asked.messages.length === 0) return;  // it has been deleted
        asked.messages = [...messages, {...answer, note}];
        keptAt = Date.now();
        save(asked);
        showConversations();
    };
    answering = controller;
    byId('send').textContent = 'Stop';
    report(null);
    try {
        answer.note = await receive(messages, answer, controller.signal, () => {
            update();
            if (Date.now() > keptAt + kSaveMilliseconds) keep('interrupted');
        });
        keep(answer.note);
    } catch (error) {
        answer.note = controller.signal.aborted ? 'stopped' : 'interrupted';
        if (!controller.signal.aborted) report(error);
        if (keptAt) keep(answer.note);
    }
    answering = null;
    byId('send').textContent = 'Send';
    if (keptAt) return update();
    if (asked.messages[kept]?.content !== text)
        draft.value = [text, draft.value].filter(Boolean).join('\n\n');
    showMessages();
}

function send() {
    const text = draft.value;
    if (answering || !text.trim()) return;
    draft.value = '';
    ask(conversation.messages.length, text);
}

// ---- Starting

async function connect() {
    document.documentElement.dataset.theme = storage.setting('theme');
    try {
        byId('model').textContent = (await (await request('v1/models')).json()).data[0].id;
        if (!isConnected && !answering) showMessages();
        isConnected = byId('key-note').hidden = true;
        report(null);
    } catch (error) {
        report(error);
    }
}

// The log follows a growing answer, unless the reader has scrolled up.
function followLog() {
    let follows = true, lastTop = 0;
    log.onscroll = () => {
        const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
        follows = isAtEnd || (follows && log.scrollTop >= lastTop);
        lastTop = log.scrollTop;
    };
    new MutationObserver(() => follows && log.scrollTo(0, log.scrollHeight))
        .observe(log, {childList: true, subtree: true});
}

for (const name of ['key', 'system', 'effort', 'theme']) {
    field(name).value = storage.setting(name);
    field(name).oninput = () => storage.saveSetting(name, field(name).value.trim());
}
for (const view of ['conversations', 'engine'])
    byId(`show-${view}`).onclick = () => showView(document.body.dataset.view === view ? 'chat' : view);
byId('show-settings').onclick = () => settings.showModal();
byId('new').onclick = () => open(storage.newConversation());
byId('composer').onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    answering ? answering.abort() : send();
};
draft.onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key === 'Escape') answering?.abort();
    if (!isSendKey(event)) return;
    event.preventDefault();
    send();
};
settings.onclose = connect;
addEventListener('storage', showConversations);
followLog();
showConversations();
connect();
watchEngine(() => isConnected);
