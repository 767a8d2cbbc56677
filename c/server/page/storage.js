// What the browser keeps: the settings, and each conversation under a key of its own.

/**
 * @typedef {object} Message
 * @property {'user'|'assistant'} role
 * @property {string} content
 * @property {string} [reasoning_content]
 * @property {string} [note] how the answer went, for people
 *
 * @typedef {object} Conversation
 * @property {1} version
 * @property {string} id
 * @property {number} saved when, in milliseconds; 0 for never
 * @property {Message[]} messages
 */

const kConversation = 'spillway.conversation.', kSetting = 'spillway.setting.';

/** @param {string} name */
export function setting(name) {
    return localStorage.getItem(kSetting + name) ?? '';
}

/**
 * @param {string} name
 * @param {string} value
 */
export function saveSetting(name, value) {
    localStorage.setItem(kSetting + name, value);
}

/** @returns {Conversation} */
export function newConversation() {
    return {version: 1, id: crypto.getRandomValues(new Uint32Array(2)).join('-'), saved: 0, messages: []};
}

/**
 * @param {string} id
 * @returns {Conversation|null}
 */
export function loadConversation(id) {
    return JSON.parse(localStorage.getItem(kConversation + id) ?? 'null');
}

/** The latest first. */
export function savedConversations() {
    const ids = Object.keys(localStorage).filter(key => key.startsWith(kConversation));
    const all = ids.flatMap(key => loadConversation(key.slice(kConversation.length)) ?? []);
    return all.sort((a, b) => b.saved - a.saved);
}

/**
 * If another tab has changed it meanwhile, that version stays, and this one gets a new id. It throws if the
 * browser has no room.
 * @param {Conversation} conversation
 */
export function saveConversation(conversation) {
    const stored = loadConversation(conversation.id), saved = Date.now();
    if (stored && stored.saved !== conversation.saved) conversation.id = newConversation().id;
    localStorage.setItem(kConversation + conversation.id, JSON.stringify({...conversation, saved}));
    conversation.saved = saved;
}

/** @param {string} id */
export function deleteConversation(id) {
    localStorage.removeItem(kConversation + id);
}
