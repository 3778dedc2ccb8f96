"use strict";
// Filters and pages each [data-page-size] list. It reads text and sets classes; it never writes markup.
document.documentElement.classList.add("has-javascript");

// Each click on "Show more" multiplies the number of visible items by this factor.
const PAGE_GROWTH_FACTOR = 10;

const formatNumber = (value) => value.toLocaleString("en");
const normalizeText = (text) => text.normalize().toLowerCase();

function initializeList(list) {
  const input = list.querySelector("input");
  if (!input) return;
  const statusOutput = list.querySelector("output");
  const moreButton = list.querySelector(".more");
  const items = [...list.querySelectorAll(".item")];
  const itemGroups = items.map((item) => item.closest(".group"));
  const pageSize = Number(list.dataset.pageSize);
  let visibleLimit = pageSize;
  let searchTexts; // computed on the first text search

  function buildSearchText(item, index) {
    const groupHeader = itemGroups[index]?.firstElementChild.textContent ?? "";
    return normalizeText(`${item.textContent} ${groupHeader}`);
  }

  function matchesTerm(term, index) {
    const findingNumber = (itemGroups[index] ?? items[index]).dataset.number;
    if (/^#\d+$/.test(term) && findingNumber) return term === "#" + findingNumber;
    searchTexts ??= items.map(buildSearchText);
    return searchTexts[index].includes(term);
  }

  function updateControls(matchCount, isFiltered) {
    const hasMore = matchCount > visibleLimit;
    const total = isFiltered
      ? `${formatNumber(matchCount)} of ${formatNumber(items.length)} match`
      : `${formatNumber(matchCount)} in all`;
    statusOutput.textContent = hasMore ? `${total}, first ${formatNumber(visibleLimit)} shown` : total;
    const nextVisibleCount = Math.min(matchCount, visibleLimit * PAGE_GROWTH_FACTOR);
    moreButton.hidden = !hasMore;
    moreButton.textContent = `Show ${formatNumber(nextVisibleCount - visibleLimit)} more`;
  }

  function updateList() {
    const terms = normalizeText(input.value).split(/\s+/).filter(Boolean);
    let matchCount = 0;
    items.forEach((item, index) => {
      const isMatch = terms.every((term) => matchesTerm(term, index));
      if (isMatch) matchCount += 1;
      item.classList.toggle("collapsed", !isMatch || matchCount > visibleLimit);
    });
    for (const group of list.querySelectorAll(".group")) {
      group.classList.toggle("collapsed", !group.querySelector(".item:not(.collapsed)"));
    }
    updateControls(matchCount, terms.length > 0);
  }

  input.addEventListener("input", () => {
    visibleLimit = pageSize;
    updateList();
  });
  moreButton.addEventListener("click", () => {
    visibleLimit *= PAGE_GROWTH_FACTOR;
    updateList();
  });
  updateList();
}

document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("[data-page-size]").forEach(initializeList);
});

// A link with data-list and data-query sets the filter of that list.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-list]");
  if (!link) return;
  const input = document.getElementById(link.dataset.list).querySelector("input");
  if (!input) return;
  input.value = link.dataset.query;
  input.dispatchEvent(new Event("input"));
});
