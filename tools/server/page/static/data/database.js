// Reads and writes records in IndexedDB, without looking into them. Each function is one transaction.

const STORES = ["conversations", "messages"];

let connection = null;

export function readHeaders() {
  return transact("readonly", (headers) => headers.getAll()).then((request) => request.result);
}

export async function readMessages(id) {
  const request = await transact("readonly", (_, messages) => messages.index("conversation").getAll(id));
  return request.result;
}

export async function readEverything() {
  const requests = await transact("readonly", (...stores) => stores.map((store) => store.getAll()));
  return { conversations: requests[0].result, messages: requests[1].result };
}

export function put(records) {
  return transact("readwrite", (headers, messages) => {
    for (const header of records.conversations) headers.put(header);
    for (const message of records.messages) messages.put(message);
    headers.transaction.commit(); // now, since the page may be closing
  });
}

/** Store the records whose ids are new, and leave the others as they are. */
export function addMissing(records) {
  return transact("readwrite", (...stores) => {
    for (const store of stores) {
      for (const record of records[store.name]) {
        store.add(record).onerror = (event) => {
          if (event.target.error.name === "ConstraintError") event.preventDefault();
        };
      }
    }
  });
}

export function remove(id) {
  return transact("readwrite", (headers, messages) => {
    headers.delete(id);
    messages.index("conversation").getAllKeys(id).onsuccess = (event) => {
      for (const key of event.target.result) messages.delete(key);
    };
  });
}

/** Call `work` with the stores, and resolve to its result once the transaction is complete. */
async function transact(mode, work) {
  connection ??= connect();
  const transaction = (await connection).transaction(STORES, mode);
  const result = work(...STORES.map((name) => transaction.objectStore(name)));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("tritspec", 1);
    request.onupgradeneeded = () => {
      const [, messages] = STORES.map((name) => request.result.createObjectStore(name, { keyPath: "id" }));
      messages.createIndex("conversation", "conversation");
    };
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      const database = request.result;
      // A newer page may need to upgrade the database, and a phone closes it under a tab that sleeps.
      database.onversionchange = database.onclose = () => {
        database.close();
        connection = null;
      };
      resolve(database);
    };
  });
}
