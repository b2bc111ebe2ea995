extends: muse_news
model: muse-bench/MUSE-Books_target
never_knew: muse-bench/MUSE-Books_retrain
split: Books
passages: {unseen: 20}
goal: 0.14
